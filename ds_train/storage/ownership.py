"""Decides which files a command may replace: those that the same command wrote, unchanged since.

The evidence is a receipt, a hash of the command and of the file's name and content. It is kept in an extended
attribute of the file, which moves with it, and in the cache, since many file systems and copies lack those.
A file without a receipt is the user's.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ds_train.errors import UserError
from ds_train.storage.cache import cache_folder
from ds_train.storage.digests import digest_of

ATTRIBUTE = "user.ds-train.receipt"


@dataclass(frozen=True)
class _Command:
    name: str
    inputs: dict[tuple[int, int], Path]
    """By device and inode, which no link and no spelling of a path changes."""
    set_aside: Callable[[Path], None] | None


_running = [_Command("", {}, None)]


@contextmanager
def outputs_of(
    command: str, inputs: Iterable[Path] = (), set_aside: Callable[[Path], None] | None = None
) -> Iterator[None]:
    """Count all that is written inside as this command's output.

    A command that must not stop at a file in its way gives `set_aside`, which moves that file to safety.
    """
    _running.append(_Command(command, {key: path for path in inputs if (key := _inode(path))}, set_aside))
    try:
        yield
    finally:
        _running.pop()


def obstacle_at(path: Path) -> str | None:
    """Say why the running command may not write this file. None means that it may."""
    if not os.path.lexists(path):
        return None
    if (key := _inode(path)) and (source := _running[-1].inputs.get(key)):
        return f"The output {path} would overwrite the input, {source}"
    if path.is_symlink() or not path.is_file():
        return f"{path} would be replaced, but it is a {'link' if path.is_symlink() else 'folder or device'}"
    if not has_receipt(path):
        return (
            f"{path} would be replaced, but `ds-train {_running[-1].name}` did not write it, or it has "
            "changed since"
        )
    return None


def check_output(path: Path) -> None:
    """Raise `UserError` unless the running command may write this file."""
    if obstacle := obstacle_at(path):
        raise UserError(f"{obstacle}. Give the output another name, or move that file away.")


def make_way(path: Path) -> None:
    """Refuse a file that may not be replaced or, if the running command has a place for it, move it there."""
    if (set_aside := _running[-1].set_aside) is None:
        check_output(path)
    elif obstacle_at(path):
        set_aside(path)


def has_receipt(path: Path) -> bool:
    """Tell whether the running command wrote this file as it is now."""
    with suppress(OSError):
        receipt = _receipt(path, path.name)
        with suppress(OSError):  # It speaks of this very file, and the cache only of its content.
            return os.getxattr(path, ATTRIBUTE) == receipt
        return receipt in _ledger(receipt).read_bytes()
    return False


def issue_receipt(content: Path, name: str) -> None:
    """Record that the running command has written `content`, which is about to take this name."""
    receipt = _receipt(content, name)
    # Without a receipt the file is as good, and a later command refuses to replace it.
    with suppress(OSError):
        os.setxattr(content, ATTRIBUTE, receipt)
    with suppress(OSError):
        _ledger(receipt).parent.mkdir(parents=True, exist_ok=True)
        with _ledger(receipt).open("ab") as file:
            file.write(receipt + b"\n")


def _receipt(content: Path, name: str) -> bytes:
    """Hash the name too, so that a result which the user keeps under another name is theirs."""
    parts = _running[-1].name, name, digest_of([content])
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32].encode()


def _ledger(receipt: bytes) -> Path:
    """Choose one of 256 files, so that a lookup reads little and an output costs no inode."""
    return cache_folder() / "receipts" / receipt[:2].decode()


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
