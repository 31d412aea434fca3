"""scripts/slurm.sh under Debian's slurmctld and slurmd. The node's three GPUs are only names."""

import json
import os
import secrets
import socket

import pytest

from tests.support.hosts import need, network
from tests.support.jobs import checkpoints, lines, tensors, write_config
from tests.support.plain import assert_same_state, train_plainly
from tests.support.shell import SCRIPTS, finish, start, wait_for
from tests.support.toys import regression

pytestmark = pytest.mark.slow

SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:3 State=IDLE
PartitionName=all Nodes=ALL Default=YES
"""
# The first job crashes once, and then dawdles until SLURM warns of its time limit.
PROBE = """
import json, os, time
from tests.support.toys import Regression

with open("ranks.jsonl", "a") as file:
    print(json.dumps([os.getenv(name) for name in ("SLURM_PROCID", "CUDA_VISIBLE_DEVICES")]), file=file)

def loss(self, net, batch, step, loss=Regression.loss):
    if not os.getenv("SLURM_RESTART_COUNT"):
        assert "DS_TRAIN_RESTARTED" in os.environ or step < 2
        time.sleep(3 * (step >= 2))
    return loss(self, net, batch, step)

Regression.loss = loss
"""


@pytest.fixture
def slurm(tmp_path):
    need("ip", "munged", "slurmctld", "slurmd", "sbatch")
    ((folder := tmp_path / "slurm") / "spool").mkdir(parents=True)
    (folder / "slurm.conf").write_text(
        SETTINGS.format(folder=folder, host=socket.gethostname().split(".")[0])
    )
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-2]\n")
    for number, device in enumerate(["/dev/null", "/dev/zero", "/dev/full"]):
        (folder / f"gpu{number}").symlink_to(device)
    (folder / "key").write_bytes(secrets.token_bytes(64))
    variables = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
    with network(0) as (machine,):

        def command(*words):
            out, err, status = finish(start(*machine.shell, *words, env=variables, cwd=tmp_path))
            assert status == 0, out + err
            return out.strip()

        files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        machine.serve(
            "munged", "-Ff", *(f"--{key}={folder / name}" for key, name in files.items()), log=folder / "log"
        )
        wait_for((folder / "munge.socket").exists, timeout=20)
        for daemon in ("slurmctld", "slurmd"):
            machine.serve(daemon, "-D", log=folder / "log", env=variables)
        wait_for(lambda: command("sinfo", "-ho", "%t") == "idle", timeout=40)
        yield command


def test_a_job_keeps_to_its_gpus_survives_a_crash_and_requeues_itself(slurm, tmp_path):
    config, run = regression(train=dict(length=20), checkpoint=dict(every=2)), tmp_path / "My [run]"
    (tmp_path / "probe.py").write_text(PROBE)
    write_config(config | dict(custom_imports=["probe"]), tmp_path / "job")
    slurm("sbatch", "--gpus-per-node=1", "--wrap", "sleep 600")
    # The script asks for its signal five minutes before the limit, and SLURM sends it up to a minute early.
    resources = "--parsable", "--gpus-per-node=2", "--time=7", "--output=out"
    job = slurm(
        "sbatch", *resources, SCRIPTS / "slurm.sh", "job.json", "--work-dir", run.name, "--restarts", 1
    )
    wait_for(lambda: not slurm("squeue", "-hj", job), timeout=400)

    out, state = (tmp_path / "out").read_text(), slurm("scontrol", "show", "job", job)
    assert "JobState=COMPLETED" in state and "Restarts=1 " in state, state + out
    assert all(
        out.count(phrase) == 1
        for phrase in ("Restart 1 of 1", "by SIGUSR1", "back into the queue", "is complete")
    ), out
    started = sorted(map(json.loads, (tmp_path / "ranks.jsonl").read_text().splitlines()))
    assert started == [[rank, "1,2"] for rank in "000111"]
    assert_same_state(tensors(run), train_plainly(config).state)
    assert [line["step"] for line in lines(run)] == list(range(1, 21)) and len(
        list(checkpoints(run)[-1].glob("rank_*"))
    ) == 2

    job = slurm("sbatch", *resources, SCRIPTS / "slurm.sh", "job.json", "--cfg-options", "optim.lrr=1")
    wait_for(lambda: not slurm("squeue", "-hj", job))
    assert "ExitCode=2:0" in slurm("scontrol", "show", "job", job)


def test_a_nodes_only_task_becomes_a_rank_for_each_gpu(slurm, tmp_path):
    """In place of ds-train, each task prints what SLURM has given it."""
    (spy := tmp_path / "ds-train").write_text('#!/bin/sh\necho "task $SLURM_PROCID $CUDA_VISIBLE_DEVICES"\n')
    spy.chmod(0o755)
    for resources, gpus in {
        "--ntasks-per-node=1 --gpus-per-node=3 --cpus-per-task=6": ["0,1,2"] * 3,
        "--ntasks=1 --gpus=2": ["0,1"] * 2,
        "--ntasks=1 --gpus-per-task=2": ["0", "1"],
        "--ntasks-per-node=2 --gpus-per-node=3": ["0,1,2"] * 2,
    }.items():
        flags = "--parsable", "--output=out-%j", f"--export=ALL,PATH={tmp_path}:{os.environ['PATH']}"
        job = slurm("sbatch", *flags, *resources.split(), SCRIPTS / "slurm.sh", "job.json")
        wait_for(lambda job=job: not slurm("squeue", "-hj", job))
        out = (tmp_path / f"out-{job}").read_text()
        tasks = sorted(line for line in out.splitlines() if line.startswith("task"))
        assert tasks == [f"task {rank} {shown}" for rank, shown in enumerate(gpus)], resources + out
