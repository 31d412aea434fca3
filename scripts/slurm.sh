#!/usr/bin/env bash
# Trains in a SLURM allocation, with one rank per assigned GPU. Five minutes before the time limit
# the job saves and goes back into the queue, until the run is complete.
#
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-gpu=8 --time=4:00:00 \
#     scripts/slurm.sh CONFIG [--restarts N] [arguments of main.py]
#
#SBATCH --job-name=ds-train
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -uo pipefail
PATH=$PATH:$PWD/.venv/bin # sbatch runs a copy of this file, which cannot tell where the clone is.
readonly MISTAKE=2 UNFINISHED=75

refuse() {
  echo "$1" >&2
  exit $MISTAKE
}

[[ ${SLURM_JOB_ID-} ]] || refuse "Submit this script with sbatch, from a folder that all nodes have."
command -v ds-train >/dev/null || refuse "ds-train is not on the PATH. Activate its environment before sbatch."

restarts=3 arguments=()
while (($#)); do
  case $1 in
    --restarts) restarts=${2-} && shift ;;
    --restarts=*) restarts=${1#*=} ;;
    *) arguments+=("$1") ;;
  esac
  shift
done
[[ $restarts =~ ^(0|[1-9][0-9]{0,8})$ ]] || refuse "--restarts takes a whole number, and got '$restarts'."

# Of the GPUs that SLURM shows it, each rank takes the one of its number. With --gpu-bind=none,
# SLURM 22.05 would show it those of other jobs too.
# The ranks end each other. Killing them at the first failure would hide its status behind theirs.
layout=(--kill-on-bad-exit=0 --wait=150 --export=ALL)
gpus=${SLURM_GPUS_ON_NODE:-1}
# One task on each node is how jobs ask for a launcher that starts a rank for each GPU.
if ((gpus > 1 && (${SLURM_NTASKS_PER_NODE:-0} == 1 || ${SLURM_NTASKS:-0} == SLURM_JOB_NUM_NODES))); then
  echo "The job has one task and $gpus GPUs per node. Each GPU gets a rank, and they share the task's cores."
  [[ ${SLURM_GPUS_PER_TASK-} ]] && layout+=(--gpus-per-task=1)
  unset SLURM_NTASKS SLURM_NTASKS_PER_NODE SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
fi
ranks_per_node=${SLURM_NTASKS_PER_NODE:-$gpus}
if [[ ${SLURM_NTASKS-} && -z ${SLURM_NTASKS_PER_NODE-} ]]; then
  layout+=(--ntasks="$SLURM_NTASKS")
else
  layout+=(--ntasks=$((SLURM_JOB_NUM_NODES * ranks_per_node)) --ntasks-per-node="$ranks_per_node")
fi
if [[ ${SLURM_CPUS_PER_TASK-} && ${SLURM_NTASKS-}${SLURM_NTASKS_PER_NODE-} ]]; then # srun does not inherit it.
  layout+=(--cpus-per-task="$SLURM_CPUS_PER_TASK")
else # Unbound, the ranks and their loaders share the job's cores.
  layout+=(--overcommit --cpu-bind=none)
fi
if ((${SLURM_CPUS_ON_NODE:-1} <= ranks_per_node)); then
  echo "Warning: the job has no cores to spare for reading data. Ask sbatch for --cpus-per-gpu=8 or so." >&2
fi

step='' warned='' ending=''
trap 'warned=yes; [[ $step ]] && kill -USR1 "$step"' USR1 # srun passes it on.
trap 'ending=yes' TERM                                    # SLURM sends this one to the ranks itself.
((${SLURM_RESTART_COUNT:-0})) && export DS_TRAIN_RESTARTED=0

for ((failures = 0; ; failures++)); do
  srun "${layout[@]}" ds-train train --nproc 1 --ask-for-requeue "${arguments[@]}" &
  step=$!
  [[ $warned ]] && kill -USR1 "$step" # It came before there was a step to tell.
  while kill -0 "$step" 2>/dev/null; do wait "$step"; done # A signal ends the wait, and not the step.
  wait "$step"
  status=$? step=''

  if [[ $ending ]] || ((status == 0 || status == MISTAKE)); then
    exit "$status"
  elif ((status == UNFINISHED)) || [[ $warned && $failures -lt $restarts ]]; then
    echo "Job $SLURM_JOB_ID goes back into the queue."
    exec scontrol requeue "$SLURM_JOB_ID"
  elif ((failures >= restarts)); then
    exit "$status"
  fi
  echo "The job failed with status $status. Restart $((failures + 1)) of $restarts." >&2
  export DS_TRAIN_RESTARTED=$SECONDS
done
