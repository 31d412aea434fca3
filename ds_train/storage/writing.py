"""Writes files atomically, and locks a folder so that only one job writes to it.

A file that is written here is either complete or absent, and never replaces one of the user's files.
ownership.py decides which files are the user's.
"""

import errno
import fcntl
import json
import logging
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ds_train.errors import UserError
from ds_train.heartbeat import heartbeat
from ds_train.storage.ownership import issue_receipt, make_way

log = logging.getLogger(__name__)

PARTIAL = ".partial."
"""The prefix of a file or folder that is still being written."""
LOCK_CONTENT = re.compile(rb"(process \d+ on .*\n)?")
"""Matches a lock file that is empty or that `folder_lock` wrote."""


@contextmanager
def atomic_write(path: Path, *, known_as_ours: bool = False) -> Iterator[Path]:
    """Yield a hidden path to write to, and rename it to `path` when the block ends without an error.

    Every output goes through here, and replaces only a file that ownership.py allows it to. A caller that has
    its own evidence that ds-train wrote the existing file passes `known_as_ours`.
    """
    if not known_as_ours:
        make_way(path)
    version_before = _version(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL}{path.name}")
    partial.unlink(missing_ok=True)  # A killed command may have left this file.
    try:
        yield partial
        issue_receipt(partial, path.name)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        # Writing may have taken hours, and another file may have appeared meanwhile.
        if _version(path) != version_before:
            make_way(path)
        partial.replace(path)
    except OSError as error:
        # The user knows the file by its final name, so the error should use that name.
        if error.strerror and str(error.filename or partial) in (str(partial), str(partial.absolute())):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def _version(path: Path) -> tuple[int, ...] | None:
    """Return a file's inode, size and modification time, or None if it does not exist."""
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def write_json(path: Path, document: Any) -> None:
    """Write a JSON document with `atomic_write`."""
    with atomic_write(path) as partial:
        partial.write_text(json.dumps(document) + "\n", encoding="utf-8")


@contextmanager
def folder_lock(folder: Path, argument: str, patience: float = 0) -> Iterator[None]:
    """Lock a folder, or raise `UserError` if another job still holds it after `patience` seconds.

    `argument` is what messages call the folder, such as "--work-dir". It is a POSIX lock, because the
    kernel releases that when the process dies, forked workers do not inherit it, and NFS supports it.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a+b", buffering=0)
    except OSError as error:
        raise UserError(f"{folder} cannot be written: {error.strerror}. Choose another {argument}.") from None
    with file:
        try:
            _lock(file.fileno(), time.monotonic() + patience)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                holder = file.read().decode(errors="replace").strip()
                advice = f"Stop that one, or choose another {argument}."
                raise UserError(f"{folder} is in use by another job ({holder}). {advice}") from None
            log.warning("%s is on a file system without locks, so a second job could write to it.", folder)
        file.seek(0)
        # Other content belongs to another program and is kept. The lock works all the same.
        if LOCK_CONTENT.fullmatch(file.read(1000)):
            with suppress(OSError):  # A full disk is reported when the first real output is written.
                file.truncate(0)
                file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        yield


def _lock(descriptor: int, deadline: float) -> None:
    """Try once a second to lock a file until `deadline`, and then raise the last attempt's `OSError`."""
    while time.monotonic() < deadline:
        with suppress(BlockingIOError, PermissionError):
            return fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        heartbeat()  # This wait has its own end.
        time.sleep(1)
    return fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def lock_holder(folder: Path) -> str | None:
    """Return the process and host that hold a folder's lock, or None if no other process does."""
    with suppress(OSError), (folder / ".lock").open("r+", encoding="utf-8", errors="replace") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return file.read().strip()
    return None
