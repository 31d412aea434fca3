"""Runs work on files so that one which hangs, or crashes a decoder, takes nothing else with it."""

import json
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

from ds_train.signals import STOP_SIGNALS, die_with_parent

Item = TypeVar("Item")
Result = TypeVar("Result")

PATIENCE_SECONDS = 60.0
MAX_JOBS = 32

_patience = 0.0  # Set in the processes of `in_parallel` alone.


@dataclass(frozen=True)
class WorkerDied:
    """Stands for the result of a process that has died."""

    reason: str


@contextmanager
def children_ignore_stop_signals() -> Iterator[None]:
    """Schedulers signal every process of a job. Those forked in here serve until their parent is done."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def report_alive() -> None:
    """Long work calls this as it goes. The alarm kills a process even while it is stuck in C code."""
    if _patience:
        signal.setitimer(signal.ITIMER_REAL, _patience)


def in_parallel(
    work: Callable[[Item], Any], items: Sequence[Item], jobs: int | None, patience: float = PATIENCE_SECONDS
) -> Generator[tuple[Item, Any], None, None]:
    """Each item with what `work` returns for it, as JSON gives it back, or with `WorkerDied`. In any order."""
    jobs = jobs or min(MAX_JOBS, len(os.sched_getaffinity(0)))
    waiting = list(reversed(range(len(items))))
    processes: dict[Connection, BaseProcess] = {}
    busy: dict[Connection, int] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                if (pipe := next((each for each in processes if each not in busy), None)) is None:
                    pipe, process = _start(lambda number: work(items[number]), patience)
                    processes[pipe] = process
                busy[pipe] = waiting.pop()
                pipe.send_bytes(b"%d" % busy[pipe])
            for pipe in cast(list[Connection], wait(list(busy))):
                try:
                    result = json.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    result = _cause_of_death(processes.pop(pipe), patience)
                yield items[busy.pop(pipe)], result
    finally:
        for process in processes.values():
            process.kill()
            process.join(timeout=1)


def _start(work: Callable[[int], Any], patience: float) -> tuple[Connection, BaseProcess]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=_serve, args=(work, theirs, patience), daemon=True
    )
    with children_ignore_stop_signals(), theirs:
        process.start()
    return ours, process


def _serve(work: Callable[[int], Any], pipe: Connection, patience: float) -> None:
    global _patience
    _patience = patience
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
    if process.exitcode == -signal.SIGALRM:
        return WorkerDied(f"gave nothing for {patience:g} seconds")
    status = process.exitcode or 0
    return WorkerDied(
        f"crashed its reader ({signal.strsignal(-status) if status < 0 else 'see the error above'})"
    )


def call_with_timeout(seconds: float, work: Callable[[], Result]) -> Result:
    """The result, or `TimeoutError`. A stuck call cannot be ended, so it is left behind on its own thread."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result(seconds)
