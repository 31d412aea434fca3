"""Reads a process's place in a job from the variables that srun sets. This module imports no torch."""

import os
import re


def is_srun_task() -> bool:
    """Return whether srun has started this process, and no other launcher has given it a rank since."""
    return "RANK" not in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ


def task_variables() -> dict[str, str]:
    """Return torch.distributed's environment variables for a job in which each task is one rank.

    A variable that is already set keeps its value.
    """
    slurm = os.environ
    # Of "gpu[03-05,9],other", the first host is "gpu03".
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", slurm["SLURM_STEP_NODELIST"]).split(",")[0]
    defaults = {
        "RANK": slurm["SLURM_PROCID"],
        "WORLD_SIZE": slurm["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": slurm["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(tasks_per_node()[int(slurm.get("SLURM_NODEID", 0))]),
        "MASTER_ADDR": first_host,
        "MASTER_PORT": str(20000 + int(slurm["SLURM_JOB_ID"]) % 10000),  # It varies with the job.
    }
    return {name: os.getenv(name, value) for name, value in defaults.items()}


def tasks_per_node() -> list[int]:
    """Return each node's number of tasks. SLURM writes [8, 8, 4] as "8(x2),4"."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.getenv("SLURM_STEP_TASKS_PER_NODE", "1"))
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
