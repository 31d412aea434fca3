"""Writes so that a file is whole or absent and replaces none of the user's, and a folder has one writer."""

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
from ds_train.storage.ownership import issue_receipt, make_way

log = logging.getLogger(__name__)

PARTIAL = ".partial."
HOLDER = re.compile(rb"(process \d+ on .*\n)?")


@contextmanager
def atomic_write(path: Path, *, known_as_ours: bool = False) -> Iterator[Path]:
    """Yield a hidden name to write to. The file takes its own only when it is whole.

    Every output goes through here, and replaces only what `ownership` allows. A caller that has evidence of
    its own for the file that is there says `known_as_ours`.
    """
    if not known_as_ours:
        make_way(path)
    before = _version(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL}{path.name}")
    partial.unlink(missing_ok=True)  # A killed command may have left it.
    try:
        yield partial
        issue_receipt(partial, path.name)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        if _version(path) != before:  # The work may have taken hours.
            make_way(path)
        partial.replace(path)
    except OSError as error:
        if error.strerror and str(error.filename or partial) in (str(partial), str(partial.absolute())):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def _version(path: Path) -> tuple[int, ...] | None:
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def write_json(path: Path, document: Any) -> None:
    with atomic_write(path) as partial:
        partial.write_text(json.dumps(document) + "\n", encoding="utf-8")


@contextmanager
def folder_lock(folder: Path, called: str, patience: float = 0) -> Iterator[None]:
    """A POSIX lock: the kernel drops it when we die, forked workers do not inherit it, and NFS has it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a+b", buffering=0)
    except OSError as error:
        raise UserError(f"{folder} cannot be written: {error.strerror}. Choose another {called}.") from None
    with file:
        try:
            _lock(file.fileno(), time.monotonic() + patience)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                holder = file.read().decode(errors="replace").strip()
                raise UserError(
                    f"{folder} is in use by another job ({holder}). Stop that one, or choose another "
                    f"{called}."
                ) from None
            log.warning("%s has no locks, so nothing keeps a second job out of it.", folder)
        file.seek(0)
        if HOLDER.fullmatch(file.read(1000)):  # Anything else is another program's, and locks as well.
            with suppress(OSError):  # The first real output reports a full disk.
                file.truncate(0)
                file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        yield


def _lock(descriptor: int, deadline: float) -> None:
    while time.monotonic() < deadline:
        with suppress(BlockingIOError, PermissionError):
            return fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(1)
    return fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def lock_holder(folder: Path) -> str | None:
    with suppress(OSError), (folder / ".lock").open("r+", encoding="utf-8", errors="replace") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return file.read().strip()
    return None
