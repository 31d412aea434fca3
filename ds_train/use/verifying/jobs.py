"""The processes of a verification. They are forked, so that torch and DeepSpeed are imported once."""

import multiprocessing
import os
import socket
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path

from ds_train.engine.ranks import Ranks
from ds_train.engine.run import train
from ds_train.errors import RunError
from ds_train.monitor.logs import log_to_console
from ds_train.stop import StopListener, die_with_parent

GRACE_SECONDS = 3


def run(work: Callable[[], object], ranks: int, errors: Path) -> tuple[int, str]:
    """The first status that is not 0, and all that the processes wrote to standard error."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    errors.write_bytes(b"")

    def process(rank: int) -> None:
        die_with_parent()
        layout = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": ranks,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        }
        os.environ.update({name: str(value) for name, value in layout.items()})
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(os.open(errors, os.O_WRONLY | os.O_APPEND), 2)
        log_to_console(speaking=False)
        try:
            work()
        except RunError as error:
            print(error, file=sys.stderr)
            sys.exit(error.exit_status)

    sys.stdout.flush()
    running = [
        multiprocessing.get_context("fork").Process(target=process, args=(rank,)) for rank in range(ranks)
    ]
    status = 0
    try:
        for each in running:
            each.start()
        while not status and (alive := [each.sentinel for each in running if each.is_alive()]):
            wait(alive)
            status = next((each.exitcode for each in running if each.exitcode), 0)
        status = status or next((each.exitcode for each in running if each.exitcode), 0)
    finally:
        for each in (each for each in running if each.pid):
            each.join(GRACE_SECONDS if status else 0)
            each.kill()
            each.join()
    return status, errors.read_text(encoding="utf-8", errors="replace").strip()


def train_as_rank(config: Path, options: Sequence[str]) -> None:
    train(str(config), options, None, None, Ranks.from_environment(), StopListener())
