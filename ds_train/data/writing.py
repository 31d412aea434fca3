"""Writes so that a file is whole or absent, and a folder has one writer."""

import errno
import fcntl
import json
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ds_train.errors import UserError

log = logging.getLogger(__name__)

PARTIAL = ".partial."


@contextmanager
def written(path: Path) -> Iterator[Path]:
    """A hidden name to write to. The file takes its own only when it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL}{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, document: Any) -> None:
    with written(path) as partial:
        partial.write_text(json.dumps(document) + "\n", encoding="utf-8")


@contextmanager
def locked(folder: Path, called: str, patience: float = 0) -> Iterator[None]:
    """A POSIX lock: the kernel drops it when we die, forked workers do not inherit it, and NFS has it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a+", encoding="utf-8")
    except OSError as error:
        raise UserError(f"{folder} cannot be written: {error.strerror}. Choose another {called}.") from None
    with file:
        try:
            _lock(file.fileno(), time.monotonic() + patience)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                raise UserError(
                    f"{folder} is in use by another job ({file.read().strip()}). Stop that one, or "
                    f"choose another {called}."
                ) from None
            log.warning("%s has no locks, so nothing keeps a second job out of it.", folder)
        file.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", file=file, flush=True)
        yield


def _lock(descriptor: int, deadline: float) -> None:
    while time.monotonic() < deadline:
        with suppress(BlockingIOError, PermissionError):
            return fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(1)
    return fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def lock_holder(folder: Path) -> str | None:
    with suppress(OSError), (folder / ".lock").open("r+", encoding="utf-8") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return file.read().strip()
    return None
