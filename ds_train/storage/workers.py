"""Runs work on files in worker processes, so that a file that hangs or crashes a decoder fails alone.

Each worker has a watchdog timer, which kills it unless it calls `report_alive` often enough.
"""

import json
import mmap
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar, cast

from ds_train.heartbeat import heartbeat
from ds_train.signals import STOP_SIGNALS, die_with_parent

Item = TypeVar("Item")
Result = TypeVar("Result")

TIMEOUT_SECONDS = 60.0
"""How long work may go without progress before it is given up, by default."""
MAX_JOBS = 32
POLL_SECONDS = 0.25

# These are set only in the worker processes of `in_parallel`.
_watchdog_seconds = 0.0
_alive_flag: mmap.mmap | None = None
"""A byte that the parent shares with its workers. They set it, and the parent clears it."""


@dataclass(frozen=True)
class WorkerDied:
    """The result for an item whose worker crashed or timed out."""

    reason: str
    """What happened, as the rest of a sentence that starts with the item's name."""


@contextmanager
def children_ignore_stop_signals() -> Iterator[None]:
    """Block the stop signals inside this context, so that processes forked here never get them.

    Schedulers signal every process of a job, but workers must keep serving until their parent is done.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def report_alive() -> None:
    """Restart this worker's watchdog timer, if it is a worker of `in_parallel`, and the job's hang timer.

    Long work calls this as it goes. The timer's signal kills a process even while it is stuck in C code.
    """
    heartbeat()
    if _alive_flag is not None:
        _alive_flag[0] = 1
        signal.setitimer(signal.ITIMER_REAL, _watchdog_seconds)


def in_parallel(
    work: Callable[[Item], Any],
    items: Sequence[Item],
    jobs: int | None,
    patience: float = TIMEOUT_SECONDS,
    on_progress: Callable[[], None] = lambda: None,
) -> Generator[tuple[Item, Any], None, None]:
    """Yield each item with the result of `work(item)`, in any order, from up to `jobs` forked workers.

    Results pass through JSON, so tuples come back as lists. If a worker crashes, or makes no progress for
    `patience` seconds, its item's result is a `WorkerDied` and a new worker takes over. While any worker
    makes progress, this process has heartbeats and calls `on_progress`.
    """
    jobs = jobs or min(MAX_JOBS, len(os.sched_getaffinity(0)))
    waiting = list(reversed(range(len(items))))
    processes: dict[Connection, BaseProcess] = {}
    busy: dict[Connection, int] = {}
    alive_flag = mmap.mmap(-1, 1)
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                if (pipe := next((idle for idle in processes if idle not in busy), None)) is None:
                    pipe, process = _start_worker(lambda number: work(items[number]), patience, alive_flag)
                    processes[pipe] = process
                busy[pipe] = waiting.pop()
                pipe.send_bytes(b"%d" % busy[pipe])
            ready = cast(list[Connection], wait(list(busy), POLL_SECONDS))
            if alive_flag[0]:
                alive_flag[0] = 0
                heartbeat()
                on_progress()
            for pipe in ready:
                try:
                    result = json.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    result = _cause_of_death(processes.pop(pipe), patience)
                yield items[busy.pop(pipe)], result
    finally:
        for process in processes.values():
            process.kill()
            process.join(timeout=1)


def _start_worker(
    work: Callable[[int], Any], patience: float, alive_flag: mmap.mmap
) -> tuple[Connection, BaseProcess]:
    """Fork a worker, and return the parent's end of its pipe and the process."""
    parent_end, child_end = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=_serve, args=(work, child_end, patience, alive_flag), daemon=True
    )
    with children_ignore_stop_signals(), child_end:
        process.start()
    return parent_end, process


def _serve(work: Callable[[int], Any], pipe: Connection, patience: float, alive_flag: mmap.mmap) -> None:
    """Run a worker's loop: receive an item's number, do the work, and send the result as JSON."""
    global _watchdog_seconds, _alive_flag
    _watchdog_seconds, _alive_flag = patience, alive_flag
    die_with_parent()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    while True:
        number = int(pipe.recv_bytes())
        report_alive()
        result = work(number)
        signal.setitimer(signal.ITIMER_REAL, 0)
        pipe.send_bytes(json.dumps(result).encode())


def _cause_of_death(process: BaseProcess, patience: float) -> WorkerDied:
    process.join()
    status = process.exitcode or 0  # A process that a signal killed has minus that signal's number.
    if status == -signal.SIGALRM:
        return WorkerDied(f"gave nothing for {patience:g} seconds")
    cause = signal.strsignal(-status) if status < 0 else "see the error above"
    return WorkerDied(f"crashed its reader ({cause})")


def call_with_timeout(seconds: float, work: Callable[[], Result]) -> Result:
    """Return `work()`, or raise `TimeoutError` if it takes longer than `seconds`.

    A stuck call cannot be interrupted, so it is left running on its own thread.
    """
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result(seconds)
