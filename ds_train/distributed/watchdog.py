"""Ends a job that has stopped making progress, and shows the stack of each rank.

The job has stalled when no rank has called `heartbeat` for `train.hang_timeout` seconds, so a rank may wait
for as long as another one works. The rank that notices says so in the store, which is torch.distributed's
key-value server, and every rank writes its stack there. When one rank hangs, all others soon wait for it in
the same collective, so the report puts the rarest stack first.
"""

import faulthandler
import itertools
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread, main_thread

import torch.distributed as dist

from ds_train.distributed.failure import POLL_SECONDS, end_now, fail
from ds_train.errors import RunError, first_few
from ds_train.heartbeat import heartbeat_count

ANSWER_SECONDS = 5
"""How long the report waits for the stacks of the other ranks."""
LAST_RESORT_SECONDS = 30
"""How long after the timeout faulthandler ends a process that has not ended itself."""
STALLED = "ds_train/stalled"
"""The key in the store that says that a rank has stalled. Each stack goes under `STALLED/<rank>`."""
PROGRESS = "ds_train/progress"
"""The key in the store for a number that grows while any rank makes progress."""

_is_timed = False
_progress_of_job = 0
"""The value of `PROGRESS` that this rank read last."""


@contextmanager
def exit_if_stuck(timeout: float | None, explain: Callable[[], str] | None = None) -> Iterator[None]:
    """Print this process's stack and exit if, inside this block, it has no heartbeat for `timeout` seconds.

    This guards work for which no joint report is possible, and does nothing inside `watching`. `explain`
    returns a sentence for the report.
    """
    if timeout is None or _is_timed:
        yield
        return

    def give_up() -> None:
        cause = f"{explain()} " if explain else ""
        end_now(f"{_headline(timeout)}\n{cause}This process is at:\n{_main_stack()}", 1)

    with _timer(timeout, give_up):
        yield


@contextmanager
def watching(store: dist.Store, rank: int, size: int, timeout: float | None) -> Iterator[None]:
    """End the job with a report if, inside this block, no rank has a heartbeat for `timeout` seconds."""
    if timeout is None:
        yield
        return
    faulthandler.register(signal.SIGUSR2, sys.__stderr__ or 2)  # Loader workers inherit this handler.
    finished, stalled = Event(), Event()

    def give_up() -> None:
        """Ask for the joint report, and exit alone if it does not end the job soon."""
        stalled.set()
        time.sleep(3 * ANSWER_SECONDS)
        end_now(f"{_headline(timeout)}\nRank 0 does not answer. Rank {rank} is at:\n{_main_stack()}", 1)

    reporter = Thread(
        target=_share_stack, args=(store.clone(), rank, size, timeout, stalled, finished), daemon=True
    )
    reporter.start()
    try:
        with _timer(timeout, give_up):
            yield
    finally:
        finished.set()
        # A thread that returns from a call to the store while Python exits would abort the process.
        reporter.join(ANSWER_SECONDS)


@contextmanager
def _timer(timeout: float, give_up: Callable[[], None]) -> Iterator[None]:
    """Have a thread call `give_up` if this block goes `timeout` seconds without progress."""
    global _is_timed
    _is_timed, finished = True, Event()
    timer = Thread(target=_enforce_hang_timeout, args=(timeout, give_up, finished), daemon=True)
    timer.start()
    try:
        yield
    finally:
        finished.set()
        timer.join()
        faulthandler.cancel_dump_traceback_later()
        _is_timed = False


def _enforce_hang_timeout(timeout: float, give_up: Callable[[], None], finished: Event) -> None:
    """Call `give_up` after `timeout` seconds without a heartbeat here or news of one elsewhere.

    This thread never uses the store, which blocks if rank 0 is the one that is frozen.
    """
    quiet_seconds, progress = 0.0, (heartbeat_count(), _progress_of_job)
    while quiet_seconds < timeout:
        # faulthandler's timer is the last resort: it needs no GIL (Python's interpreter lock), which the main
        # thread may never release.
        faulthandler.dump_traceback_later(timeout + LAST_RESORT_SECONDS, exit=True, file=sys.__stderr__ or 2)
        if finished.wait(POLL_SECONDS):
            return
        before, progress = progress, (heartbeat_count(), _progress_of_job)
        quiet_seconds = quiet_seconds + POLL_SECONDS if progress == before else 0
    give_up()


def _share_stack(
    store: dist.Store, rank: int, size: int, timeout: float, stalled: Event, finished: Event
) -> None:
    """Share heartbeats until the job stalls, and then this rank's stack. The first rank to do so reports."""
    global _progress_of_job
    with suppress(dist.DistError):  # `end_together` reports a lost store.
        shared = heartbeat_count()
        while not (stalled.is_set() or store.check([STALLED])):
            if finished.wait(POLL_SECONDS):
                return
            before, shared = shared, heartbeat_count()
            _progress_of_job = store.add(PROGRESS, shared - before)
        stack = _main_stack()
        if "dataloader.py" in stack:  # This rank waits for data, so its workers print their stacks too.
            for worker in multiprocessing.active_children():
                os.kill(worker.pid or 0, signal.SIGUSR2)
        store.set(f"{STALLED}/{rank}", stack)
        if store.add(STALLED, 1) == 1:
            fail(store, RunError(_report(store, size, timeout)), rank)


def _main_stack() -> str:
    """Format the main thread's stack, without the frames that precede the training job."""
    frames = traceback.extract_stack(sys._current_frames()[main_thread().ident or 0])
    from_run_job = itertools.dropwhile(lambda frame: not frame.filename.endswith("training/run.py"), frames)
    return "".join(traceback.format_list(list(from_run_job) or frames)).rstrip()


def _headline(timeout: float) -> str:
    return f"The job has made no progress for {timeout:g} seconds, which is train.hang_timeout."


def _report(store: dist.Store, size: int, timeout: float) -> str:
    """Wait briefly for all stacks, and list the ranks by where they are, the likely culprits first."""
    keys = [f"{STALLED}/{rank}" for rank in range(size)]
    deadline = time.monotonic() + ANSWER_SECONDS
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    ranks_at = defaultdict(list)
    for rank, key in enumerate(keys):
        silent = "does not answer: it is frozen, its node is lost, or it is inside a call that holds the GIL."
        ranks_at[f"is at:\n{store.get(key).decode()}" if store.check([key]) else silent].append(str(rank))
    # Silent ranks come first, then the rarest stacks. In a tie, ranks that wait in a collective come last.
    rarest_first = sorted(
        ranks_at,
        key=lambda place: (place.startswith("is at"), len(ranks_at[place]), "/distributed/" in place),
    )
    return "\n".join(
        [_headline(timeout), *(f"Rank {first_few(ranks_at[place], 16)} {place}" for place in rarest_first)]
    )
