"""Collects outputs in a temporary folder, and moves them into place together once they are complete.

This protects the user's files when several outputs belong together, or when they are written by code that
does not use `atomic_write`, such as a user's own `Task.predict`.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ds_train.errors import UserError
from ds_train.storage.ownership import check_output, has_receipt
from ds_train.storage.writing import PARTIAL, atomic_write


@contextmanager
def staged_output(destination: Path, *, keep_finished: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to instead of `destination`, which is a file or a folder.

    When the block ends, whatever was written to that path or beside it moves to `destination` or beside it. A
    failure leaves nothing behind, except that `keep_finished` keeps the files of an output folder that were
    complete.
    """
    is_folder = destination.is_dir()
    if is_folder and destination.name in ("", ".."):  # As typed, "." and ".." do not give the folder's name.
        destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    parent = destination if is_folder else destination.parent
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=parent) as name:
        staging = Path(name).absolute()
        staged_path = staging / destination.name
        if is_folder:
            staged_path.mkdir()
        try:
            yield staged_path
        except BaseException:
            with suppress(OSError, UserError):
                if keep_finished:
                    _move_into_place(_finished_files(staged_path), staging, destination.parent)
            raise
        _move_into_place(sorted(staging.rglob("*")), staging, destination.parent)


def _finished_files(folder: Path) -> list[Path]:
    """List the complete files in a failed task's output folder.

    The newest file may be truncated, so it counts only if `atomic_write` has given it a receipt.
    """
    times = {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}
    latest = max(times.values(), default=0)
    return [path for path, time in times.items() if time < latest or has_receipt(path)]


def _move_into_place(paths: list[Path], staging: Path, folder: Path) -> None:
    """Move these paths from `staging` into `folder`. If any would replace a user's file, move none."""
    targets = {path: folder / path.relative_to(staging) for path in paths}
    for path, target in targets.items():
        if not (path.is_dir() and target.is_dir()):
            check_output(target)
    for path, target in targets.items():
        if path.is_symlink():
            if not os.path.lexists(target):
                shutil.move(path, target)
        elif path.is_dir():
            target.mkdir(exist_ok=True)
        else:
            with atomic_write(target) as partial:
                shutil.move(path, partial)
