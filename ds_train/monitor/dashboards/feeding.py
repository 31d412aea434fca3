"""Training's side: starts the feeders, and passes on what they say."""

import logging
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ds_train.monitor.dashboards.feeder import SAYS
from ds_train.storage.workers import children_ignore_stop_signals

log = logging.getLogger(__name__)

FINISH_SECONDS = 120


@contextmanager
def running_dashboards(names: Sequence[str], run: Path, step: int) -> Iterator[None]:
    """What the dashboards have of `step` and later ones, this job replaces."""
    feeders = [_start(name, run, step) for name in names]
    yield  # After a failure, the end of their input tells them to finish.
    deadline = time.monotonic() + FINISH_SECONDS
    for name, (process, listener) in zip(names, feeders, strict=True):
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(b"\n")
        listener.join(max(0, deadline - time.monotonic()))
        if listener.is_alive():
            log.warning("%s has not finished after %d seconds, and is ended.", name, FINISH_SECONDS)
            process.kill()


def _start(name: str, run: Path, step: int) -> tuple[subprocess.Popen[bytes], threading.Thread]:
    command = [sys.executable, "-P", "-m", "ds_train.monitor.dashboards.feeder", name, str(run), str(step)]
    pipe = subprocess.PIPE
    with children_ignore_stop_signals():
        process = subprocess.Popen(
            command, 0, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
        )
    listener = threading.Thread(target=_listen, args=(name, process), daemon=True)
    listener.start()
    return process, listener


def _listen(name: str, process: subprocess.Popen[bytes]) -> None:
    last = ""
    for line in process.stdout or []:
        last = line.decode(errors="replace").rstrip() or last
        log.log(
            logging.INFO if last.startswith(SAYS) else logging.DEBUG, "%s: %s", name, last.removeprefix(SAYS)
        )
    if status := process.wait():
        log.warning(
            "%s has failed with status %d, and training goes on. The next job sends what it missed. %s",
            *(name, status, last),
        )
