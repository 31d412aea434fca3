"""Decides which files a command may replace: only those that it wrote itself and that have not changed.

The evidence is a receipt, which is a hash of the command's name, the file's name and the file's content. It
is stored in an extended attribute of the file, which moves with the file. It is also stored in the cache
folder, since many file systems and copies lack extended attributes. A file without a receipt is the user's.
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

RECEIPT_ATTRIBUTE = "user.ds-train.receipt"


@dataclass(frozen=True)
class _Command:
    """A running ds-train command, as `outputs_of` describes it."""

    name: str
    inputs: dict[tuple[int, int], Path]
    """Its input files, by device and inode, which are the same through any link or spelling of a path."""
    set_aside: Callable[[Path], None] | None
    """Moves a user's file out of an output's way. If None, such a file is an error."""


_commands = [_Command("", {}, None)]
"""The stack of nested `outputs_of` contexts. The last is the running command."""


@contextmanager
def outputs_of(
    command: str, inputs: Iterable[Path] = (), set_aside: Callable[[Path], None] | None = None
) -> Iterator[None]:
    """Treat every file that is written inside this context as an output of `command`.

    Its `inputs` are never overwritten. A command that must not stop when a file is in its way passes
    `set_aside`, a function that moves that file to safety.
    """
    _commands.append(_Command(command, {key: path for path in inputs if (key := _inode(path))}, set_aside))
    try:
        yield
    finally:
        _commands.pop()


def why_not_writable(path: Path) -> str | None:
    """Return why the running command may not write this file, or None if it may."""
    if not os.path.lexists(path):
        return None
    if (key := _inode(path)) and (source := _commands[-1].inputs.get(key)):
        return f"The output {path} would overwrite the input, {source}"
    if path.is_symlink() or not path.is_file():
        return f"{path} would be replaced, but it is a {'link' if path.is_symlink() else 'folder or device'}"
    if not has_receipt(path):
        command = f"`ds-train {_commands[-1].name}`"
        return f"{path} would be replaced, but {command} did not write it, or it has changed since"
    return None


def check_output(path: Path) -> None:
    """Raise `UserError` unless the running command may write this file."""
    if obstacle := why_not_writable(path):
        raise UserError(f"{obstacle}. Give the output another name, or move that file away.")


def make_way(path: Path) -> None:
    """Prepare to write `path`. A file that may not be replaced is set aside, or raises `UserError`.

    The file is set aside only if the running command has passed `set_aside` to `outputs_of`.
    """
    if (set_aside := _commands[-1].set_aside) is None:
        check_output(path)
    elif why_not_writable(path):
        set_aside(path)


def has_receipt(path: Path) -> bool:
    """Tell whether the running command wrote this file, and it has not changed since."""
    with suppress(OSError):
        receipt = _receipt(path, path.name)
        # The attribute comes first: it describes this very file, while the cache knows only its content.
        with suppress(OSError):
            return os.getxattr(path, RECEIPT_ATTRIBUTE) == receipt
        return receipt in _receipt_file(receipt).read_bytes()
    return False


def issue_receipt(content: Path, name: str) -> None:
    """Record that the running command wrote the file `content`, which is about to be renamed `name`."""
    receipt = _receipt(content, name)
    # Failing to store a receipt does no harm, except that a later command refuses to replace the file.
    with suppress(OSError):
        os.setxattr(content, RECEIPT_ATTRIBUTE, receipt)
    with suppress(OSError):
        _receipt_file(receipt).parent.mkdir(parents=True, exist_ok=True)
        with _receipt_file(receipt).open("ab") as file:
            file.write(receipt + b"\n")


def _receipt(content: Path, name: str) -> bytes:
    """Compute the receipt for the file `content` under this name.

    The name is hashed too, so that a result which the user has renamed in order to keep it counts as theirs.
    """
    parts = _commands[-1].name, name, digest_of([content])
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32].encode()


def _receipt_file(receipt: bytes) -> Path:
    """Return the cache file that holds a receipt.

    Receipts are spread over 256 files, so that a lookup reads little and an output needs no inode of its own.
    """
    return cache_folder() / "receipts" / receipt[:2].decode()


def _inode(path: Path) -> tuple[int, int] | None:
    """Return a file's device and inode numbers, or None if it is inaccessible."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
