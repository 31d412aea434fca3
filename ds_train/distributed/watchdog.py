"""Ends a job that has stopped making progress, and shows where each rank stood.

When one rank hangs, all others soon wait for it. So the report puts the rarest place first.
"""

import faulthandler
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from ds_train.distributed.failure import POLL_SECONDS, end_now, fail
from ds_train.errors import RunError, first_few

ANSWER_SECONDS = 5
LAST_RESORT_SECONDS = 30
STALLED = "ds_train/stalled"

_quiet_seconds = 0.0


def heartbeat() -> None:
    """This rank has finished a micro-batch, or come to a meeting with the others."""
    global _quiet_seconds
    _quiet_seconds = 0.0


@contextmanager
def exit_if_stuck(timeout: float | None) -> Iterator[None]:
    """For what a rank does before it has met the others. It can only print its own stack, and exit."""
    if timeout:
        faulthandler.dump_traceback_later(timeout, exit=True, file=sys.__stderr__ or 2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def watching(store: dist.Store, rank: int, size: int, timeout: float | None) -> Iterator[None]:
    if timeout is None:
        yield
        return
    faulthandler.register(signal.SIGUSR2, sys.__stderr__ or 2)  # Loader workers inherit it.
    finished, stalled = threading.Event(), threading.Event()
    answerer = threading.Thread(
        target=_answer, args=(store.clone(), rank, size, timeout, stalled, finished), daemon=True
    )
    answerer.start()
    clock = threading.Thread(target=_count, args=(rank, timeout, stalled, finished), daemon=True)
    clock.start()
    try:
        yield
    finally:
        finished.set()
        clock.join()
        answerer.join(ANSWER_SECONDS)  # To return from the store while Python exits would abort the process.
        faulthandler.cancel_dump_traceback_later()


def _count(rank: int, timeout: float, stalled: threading.Event, finished: threading.Event) -> None:
    """It leaves the store alone, which blocks if rank 0 is the one that is frozen."""
    global _quiet_seconds
    heartbeat()
    while _quiet_seconds < timeout:
        # This one needs no GIL, which the main thread may never release.
        faulthandler.dump_traceback_later(timeout + LAST_RESORT_SECONDS, exit=True, file=sys.__stderr__ or 2)
        if finished.wait(POLL_SECONDS):
            return
        _quiet_seconds += POLL_SECONDS
    stalled.set()
    time.sleep(3 * ANSWER_SECONDS)
    end_now(f"{_headline(timeout)}\nRank 0 does not answer. Rank {rank} is at:\n{_main_stack()}", 1)


def _answer(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: float,
    stalled: threading.Event,
    finished: threading.Event,
) -> None:
    with suppress(dist.DistError):  # `end_together` reports that.
        while not (stalled.is_set() or store.check([STALLED])):
            if finished.wait(POLL_SECONDS):
                return
        stack = _main_stack()
        if "dataloader.py" in stack:
            for worker in multiprocessing.active_children():
                os.kill(worker.pid or 0, signal.SIGUSR2)
        store.set(f"{STALLED}/{rank}", stack)
        if store.add(STALLED, 1) == 1:
            fail(store, RunError(_report(store, size, timeout)), rank)


def _main_stack() -> str:
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    own = itertools.dropwhile(lambda frame: not frame.filename.endswith("training/run.py"), frames)
    return "".join(traceback.format_list(list(own) or frames)).rstrip()


def _headline(timeout: float) -> str:
    return f"The job has made no progress for {timeout:g} seconds, which is train.hang_timeout."


def _report(store: dist.Store, size: int, timeout: float) -> str:
    keys = [f"{STALLED}/{rank}" for rank in range(size)]
    deadline = time.monotonic() + ANSWER_SECONDS
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    places = defaultdict(list)
    for rank, key in enumerate(keys):
        silent = "does not answer: it is frozen, its node is lost, or it is inside a call that holds the GIL."
        places[f"is at:\n{store.get(key).decode()}" if store.check([key]) else silent].append(str(rank))
    rarest = sorted(
        places, key=lambda place: (place.startswith("is at"), len(places[place]), "/distributed/" in place)
    )
    return "\n".join(
        [_headline(timeout), *(f"Rank {first_few(places[place], 16)} {place}" for place in rarest)]
    )
