"""Runs a function in several CPU processes that form one job, for `ds-train verify` and `ds-train check`."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from ds_train.distributed.ranks import Ranks
from ds_train.errors import RunError
from ds_train.launch.addresses import loopback_job
from ds_train.monitor.logs import log_to_console
from ds_train.signals import StopListener, die_with_parent
from ds_train.training.run import run_job

GRACE_SECONDS = 3
"""After one process has failed, each of the other processes gets this long to report its own error."""


def use_one_cpu_thread() -> None:
    """Keep this process and its children off the GPUs, and on one thread each."""
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)


def run(
    work: Callable[[], object], ranks: int, errors: Path, *, start: str = "fork", timeout: float | None = None
) -> tuple[int | None, str]:
    """Run `work` in `ranks` processes, and return their exit status and their standard error.

    The status is the first that is not 0, or None if they were still running after `timeout` seconds. The
    file `errors` collects standard error. `start` is multiprocessing's start method: forking saves each
    process the time to import torch.
    """
    job = os.environ | loopback_job(ranks)
    errors.write_bytes(b"")
    sys.stdout.flush()
    context: Any = multiprocessing.get_context(start)
    processes = [
        context.Process(target=_run_process, args=(work, job | {"RANK": rank, "LOCAL_RANK": rank}, errors))
        for rank in map(str, range(ranks))
    ]
    status: int | None = 0
    deadline = timeout and time.monotonic() + timeout
    try:
        for process in processes:
            process.start()
        while not status and (alive := [process.sentinel for process in processes if process.is_alive()]):
            if not wait(alive, deadline and deadline - time.monotonic()):
                return None, ""
            status = next((process.exitcode for process in processes if process.exitcode), 0)
        status = status or next((process.exitcode for process in processes if process.exitcode), 0)
    finally:
        for process in (process for process in processes if process.pid):
            process.join(GRACE_SECONDS if status else 0)
            process.kill()
            process.join()
    return status, errors.read_text(encoding="utf-8", errors="replace").strip()


def _run_process(work: Callable[[], object], environment: dict[str, str], errors: Path) -> None:
    die_with_parent()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(errors, os.O_WRONLY | os.O_APPEND), 2)
    log_to_console(enabled=False)
    try:
        work()
    except RunError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)


def train_as_rank(config: Path, options: Sequence[str], checkpoint: Path | None = None) -> None:
    """Train as one rank of a job that `run` has started."""
    run_job(str(config), options, None, checkpoint, Ranks.from_environment(), StopListener())
