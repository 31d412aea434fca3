"""Starts and stops the feeder processes from the training job, and logs their output.

A feeder sends the run's metrics to one dashboard: see feeder.py.
"""

import logging
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ds_train.monitor.dashboards.feeder import USER_MESSAGE_PREFIX
from ds_train.storage.workers import children_ignore_stop_signals

log = logging.getLogger(__name__)

FINISH_SECONDS = 120


@contextmanager
def running_dashboards(names: Sequence[str], run: Path, step: int) -> Iterator[None]:
    """Keep a feeder running for each named dashboard, and wait for them to finish afterwards.

    Whatever the dashboards hold for `step` and later steps is replaced by what this job reports.
    """
    feeders = [_start(name, run, step) for name in names]
    yield  # If the job fails here, its exit closes the feeders' input, which also tells them to finish.
    deadline = time.monotonic() + FINISH_SECONDS
    for name, (process, listener) in zip(names, feeders, strict=True):
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(b"\n")
        listener.join(max(0, deadline - time.monotonic()))
        if listener.is_alive():
            log.warning("%s has not finished after %d seconds, so it is killed.", name, FINISH_SECONDS)
            process.kill()


def _start(name: str, run: Path, step: int) -> tuple[subprocess.Popen[bytes], threading.Thread]:
    """Start one feeder, and a thread that logs its output."""
    command = [sys.executable, "-P", "-m", "ds_train.monitor.dashboards.feeder", name, str(run), str(step)]
    pipe = subprocess.PIPE
    with children_ignore_stop_signals():
        process = subprocess.Popen(
            command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
        )
    listener = threading.Thread(target=_log_output, args=(name, process), daemon=True)
    listener.start()
    return process, listener


def _log_output(name: str, process: subprocess.Popen[bytes]) -> None:
    """Log a feeder's output until it exits, and warn if it failed."""
    last_line = ""
    for line in process.stdout or []:
        last_line = line.decode(errors="replace").rstrip() or last_line
        level = logging.INFO if last_line.startswith(USER_MESSAGE_PREFIX) else logging.DEBUG
        log.log(level, "%s: %s", name, last_line.removeprefix(USER_MESSAGE_PREFIX))
    if status := process.wait():
        message = "%s has failed with status %d, and training goes on. The next job sends what it missed. %s"
        log.warning(message, name, status, last_line)
