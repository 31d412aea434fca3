"""Recognises progress in code that does not call `heartbeat`, such as a library's download of a model.

It suits only the start of a job. Later, the processes that feed dashboards are active even while ranks hang.
"""

import re
import resource
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ds_train.heartbeat import heartbeat

PROGRESS_BYTES = 2**20
"""This much activity is a heartbeat. A loop that only logs its retries stays below it."""
LOOKS_PER_TIMEOUT = 10
THREADS = Path("/proc/self/task")

_is_observed = False


@contextmanager
def activity_as_heartbeat(timeout: float | None) -> Iterator[None]:
    """Count it as progress, inside this block, that this process reads, writes or fills new memory.

    That includes its children. It excludes the threads that are already running beside this one, since
    those are the job's own watchers and the store's server.
    """
    global _is_observed
    if timeout is None or _is_observed:  # One observer would take the other's reading for progress.
        yield
        return
    _is_observed, finished = True, threading.Event()
    ignored = {int(thread.name) for thread in THREADS.iterdir()} - {threading.get_native_id()}
    observer = threading.Thread(target=_observe, args=(ignored, timeout, finished), daemon=True)
    observer.start()
    try:
        yield
    finally:
        finished.set()
        observer.join()
        _is_observed = False


def _observe(ignored: set[int], timeout: float, finished: threading.Event) -> None:
    """Call `heartbeat` whenever the counters have grown by `PROGRESS_BYTES` together."""
    ignored = ignored | {threading.get_native_id()}
    before, grown = _byte_counters(ignored), 0
    while not finished.wait(timeout / LOOKS_PER_TIMEOUT):
        now = _byte_counters(ignored)
        grown += sum(count - before.get(name, 0) for name, count in now.items())
        before |= now
        if grown >= PROGRESS_BYTES:
            grown = 0
            heartbeat()


def _byte_counters(ignored: Collection[int]) -> dict[str, int]:
    """Return the peak memory, and what each thread and each child process has read and written."""
    counters = {"memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}  # Linux gives KiB.
    threads = [thread for thread in THREADS.iterdir() if int(thread.name) not in ignored]
    children = [Path(f"/proc/{child.pid}") for child in psutil.Process().children(recursive=True)]
    for folder in threads + children:
        with suppress(OSError):  # It has just ended, or the kernel keeps no such counts.
            counters[folder.name] = sum(map(int, re.findall(r"[rw]char: (\d+)", (folder / "io").read_text())))
    return counters
