"""Ends a job that has stopped making progress, and shows the stack of each rank.

A rank has stalled when it has not called `heartbeat` for `train.hang_timeout` seconds. It then says so in the
store, which is torch.distributed's key-value server, and every rank writes its stack there. When one rank
hangs, all others soon wait for it in the same collective, so the report puts the rarest stack first.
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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread, main_thread

import torch.distributed as dist

from ds_train.distributed.failure import POLL_SECONDS, end_now, fail
from ds_train.errors import RunError, first_few

ANSWER_SECONDS = 5
"""How long the report waits for the stacks of the other ranks."""
LAST_RESORT_SECONDS = 30
"""How long after the timeout faulthandler ends a process that has not ended itself."""
STALLED = "ds_train/stalled"
"""The key in the store that says that a rank has stalled. Each stack goes under `STALLED/<rank>`."""

_quiet_seconds = 0.0


def heartbeat() -> None:
    """Restart the hang timer. A rank calls this after each micro-batch, and when it enters an exchange."""
    global _quiet_seconds
    _quiet_seconds = 0.0


@contextmanager
def exit_if_stuck(timeout: float | None) -> Iterator[None]:
    """Print this rank's stack and exit if the block takes longer than `timeout` seconds.

    This guards the work before the ranks have connected, when no joint report is possible.
    """
    if timeout:
        faulthandler.dump_traceback_later(timeout, exit=True, file=sys.__stderr__ or 2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def watching(store: dist.Store, rank: int, size: int, timeout: float | None) -> Iterator[None]:
    """End the job with a report if, inside this block, a rank has no heartbeat for `timeout` seconds."""
    if timeout is None:
        yield
        return
    faulthandler.register(signal.SIGUSR2, sys.__stderr__ or 2)  # Loader workers inherit this handler.
    finished, stalled = Event(), Event()
    reporter = Thread(
        target=_share_stack, args=(store.clone(), rank, size, timeout, stalled, finished), daemon=True
    )
    reporter.start()
    timer = Thread(target=_time_silence, args=(rank, timeout, stalled, finished), daemon=True)
    timer.start()
    try:
        yield
    finally:
        finished.set()
        timer.join()
        # A thread that returns from a call to the store while Python exits would abort the process.
        reporter.join(ANSWER_SECONDS)
        faulthandler.cancel_dump_traceback_later()


def _time_silence(rank: int, timeout: float, stalled: Event, finished: Event) -> None:
    """Set `stalled` after `timeout` seconds without a heartbeat, and exit if no report ends the job soon.

    This thread never uses the store, which blocks if rank 0 is the one that is frozen.
    """
    global _quiet_seconds
    heartbeat()
    while _quiet_seconds < timeout:
        # faulthandler's timer is the last resort: it needs no GIL (Python's interpreter lock), which the main
        # thread may never release.
        faulthandler.dump_traceback_later(timeout + LAST_RESORT_SECONDS, exit=True, file=sys.__stderr__ or 2)
        if finished.wait(POLL_SECONDS):
            return
        _quiet_seconds += POLL_SECONDS
    stalled.set()
    time.sleep(3 * ANSWER_SECONDS)
    end_now(f"{_headline(timeout)}\nRank 0 does not answer. Rank {rank} is at:\n{_main_stack()}", 1)


def _share_stack(
    store: dist.Store, rank: int, size: int, timeout: float, stalled: Event, finished: Event
) -> None:
    """Wait for any rank to stall, then write this rank's stack to the store. The first to do so reports."""
    with suppress(dist.DistError):  # `end_together` reports a lost store.
        while not (stalled.is_set() or store.check([STALLED])):
            if finished.wait(POLL_SECONDS):
                return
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
