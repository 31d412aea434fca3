"""Ends every rank, with one message and one status, when any rank fails.

The others may be waiting in a collective that never returns, and not every launcher kills them. So a
thread on each rank watches the job's store for the news.
"""

import json
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

from ds_train.errors import RunError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
_ending = threading.Lock()
_checks: list[Callable[[dist.Store], None]] = []
_store: dist.Store | None = None


def job_store() -> dist.Store:
    """Return the store that all ranks share. Only the main thread may use it."""
    assert _store is not None, "the job has one rank, or has not begun"
    return _store


def also_watch(check: Callable[[dist.Store], None]) -> None:
    """Have the watching thread run `check` on the store now and then. A `RunError` from it ends the job."""
    _checks.append(check)


@contextmanager
def end_together(store: dist.Store, rank: int, size: int) -> Iterator[None]:
    if size == 1:
        try:
            yield
        except Exception as error:
            log.debug(_explain(error, rank))
            raise
        return
    global _store
    _store, finished = store, threading.Event()
    # With a connection of its own: the main thread may be blocked on the shared one.
    watcher = threading.Thread(target=_watch, args=(store.clone(), finished, rank), daemon=True)
    watcher.start()
    try:
        yield
    except BaseException as error:
        fail(store, error, rank)
    finished.set()
    watcher.join()
    _store = None
    _checks.clear()


def _explain(error: BaseException, rank: int) -> str:
    if isinstance(error, RunError):
        return str(error)
    return f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"


def fail(store: dist.Store, error: BaseException, rank: int) -> None:
    _ending.acquire()
    message, status = _explain(error, rank), error.exit_status if isinstance(error, RunError) else 1
    try:
        if store.add("ds_train/failures", 1) == 1:
            print(message, file=sys.stderr, flush=True)
            store.set("ds_train/failure", json.dumps([message, status]))
        message, status = json.loads(store.get("ds_train/failure"))
    except dist.DistError:
        print(message, file=sys.stderr, flush=True)
    _exit(message, status)


def _watch(store: dist.Store, finished: threading.Event, rank: int) -> None:
    try:
        while not store.check(["ds_train/failure"]):
            if finished.wait(POLL_SECONDS):
                return
            for check in _checks:
                check(store)
        message, status = json.loads(store.get("ds_train/failure"))
        _ending.acquire()
    except RunError as error:
        fail(store, error, rank)
    except dist.DistError:
        _ending.acquire()
        message, status = f"Rank {rank} lost contact with rank 0, and stops.", 1
        print(message, file=sys.stderr, flush=True)
    _exit(message, status)


def end_now(message: str, status: int) -> None:
    """Without the store, which does not answer."""
    print(message, file=sys.stderr, flush=True)
    _exit(message, status)


def _exit(message: str, status: int) -> None:
    log.debug(message)  # For train.log. The console has it already.
    time.sleep(2 * POLL_SECONDS)  # Until all have read the news, rank 0's store must stay.
    if sys.stdout.isatty():
        print("\x1b[?25h", end="", flush=True)  # The progress bar hid the cursor.
    os._exit(status)  # An orderly exit would wait for the process group.
