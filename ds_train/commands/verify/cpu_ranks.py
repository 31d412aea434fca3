"""The CPU ranks of a verification or a trial."""

import multiprocessing
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from ds_train.distributed.ranks import Ranks
from ds_train.errors import RunError
from ds_train.monitor.logs import log_to_console
from ds_train.signals import StopListener, die_with_parent
from ds_train.training.run import run_job

GRACE_SECONDS = 3


def run(
    work: Callable[[], object], ranks: int, errors: Path, *, start: str = "fork", seconds: float | None = None
) -> tuple[int | None, str]:
    """Return the first status that is not 0, and all that the processes wrote to standard error.

    The status is None if they were still running after `seconds`. Forking spares each the import of torch.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {
            "WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe.getsockname()[1]),
        }
    errors.write_bytes(b"")
    sys.stdout.flush()
    context: Any = multiprocessing.get_context(start)
    running = [
        context.Process(
            target=_process, args=(work, {**os.environ, **job, "RANK": rank, "LOCAL_RANK": rank}, errors)
        )
        for rank in map(str, range(ranks))
    ]
    status: int | None = 0
    deadline = seconds and time.monotonic() + seconds
    try:
        for each in running:
            each.start()
        while not status and (alive := [each.sentinel for each in running if each.is_alive()]):
            if not wait(alive, deadline and deadline - time.monotonic()):
                return None, ""
            status = next((each.exitcode for each in running if each.exitcode), 0)
        status = status or next((each.exitcode for each in running if each.exitcode), 0)
    finally:
        for each in (each for each in running if each.pid):
            each.join(GRACE_SECONDS if status else 0)
            each.kill()
            each.join()
    return status, errors.read_text(encoding="utf-8", errors="replace").strip()


def _process(work: Callable[[], object], environment: dict[str, str], errors: Path) -> None:
    die_with_parent()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(errors, os.O_WRONLY | os.O_APPEND), 2)
    log_to_console(speaking=False)
    try:
        work()
    except RunError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)


def train_as_rank(config: Path, options: Sequence[str], checkpoint: Path | None = None) -> None:
    run_job(str(config), options, None, checkpoint, Ranks.from_environment(), StopListener())
