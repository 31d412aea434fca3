"""Ends every rank, with one message and one exit status, when any rank fails.

The other ranks may be waiting in a collective that never returns, and not every launcher kills them. So the
failing rank writes its error to the store, which is torch.distributed's key-value server, and a watcher
thread on each rank polls the store and exits when it finds one.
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
_exit_lock = threading.Lock()
"""The first thread to end the process takes this and never releases it, so that no other reports too."""
_checks: list[Callable[[dist.Store], None]] = []
_store: dist.Store | None = None


def job_store() -> dist.Store:
    """Return the store that all ranks share. Only the main thread may use it."""
    assert _store is not None, "the job has one rank, or has not begun"
    return _store


def also_watch(check: Callable[[dist.Store], None]) -> None:
    """Have the watcher thread call `check` at each poll of the store. A `RunError` from it ends the job."""
    _checks.append(check)


@contextmanager
def end_together(store: dist.Store, rank: int, size: int) -> Iterator[None]:
    """Turn an exception inside this block, on any rank, into the exit of all ranks.

    With a single rank the exception is logged and propagates as usual.
    """
    if size == 1:
        try:
            yield
        except Exception as error:
            log.debug(_explain(error, rank))
            raise
        return
    global _store
    _store, finished = store, threading.Event()
    # The watcher gets its own connection, since the main thread may be blocked on the shared one.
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
    """Return the message of an expected error, or the traceback of any other."""
    if isinstance(error, RunError):
        return str(error)
    return f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"


def fail(store: dist.Store, error: BaseException, rank: int) -> None:
    """Tell all ranks about the error, and exit with the status of the job's first failure."""
    _exit_lock.acquire()
    message, status = _explain(error, rank), error.exit_status if isinstance(error, RunError) else 1
    try:
        if store.add("ds_train/failures", 1) == 1:  # Only the first rank to fail prints its message.
            print(message, file=sys.stderr, flush=True)
            store.set("ds_train/failure", json.dumps([message, status]))
        message, status = json.loads(store.get("ds_train/failure"))
    except dist.DistError:
        print(message, file=sys.stderr, flush=True)
    _exit(message, status)


def _watch(store: dist.Store, finished: threading.Event, rank: int) -> None:
    """Poll the store until `finished` is set, and exit the process if any rank fails or the store is lost."""
    try:
        while not store.check(["ds_train/failure"]):
            if finished.wait(POLL_SECONDS):
                return
            for check in _checks:
                check(store)
        message, status = json.loads(store.get("ds_train/failure"))
        _exit_lock.acquire()
    except RunError as error:
        fail(store, error, rank)
    except dist.DistError:
        _exit_lock.acquire()
        end_now(f"Rank {rank} lost contact with rank 0, and stops.", 1)
    _exit(message, status)


def end_now(message: str, status: int) -> None:
    """Print the message and exit this process alone. Use it when the store does not answer."""
    print(message, file=sys.stderr, flush=True)
    _exit(message, status)


def _exit(message: str, status: int) -> None:
    log.debug(message)  # This is for train.log. The console already shows it.
    time.sleep(2 * POLL_SECONDS)  # Rank 0 hosts the store, and must stay until all have read the failure.
    if sys.stdout.isatty():
        print("\x1b[?25h", end="", flush=True)  # The progress bar hid the cursor.
    os._exit(status)  # An orderly exit would wait for the process group.
