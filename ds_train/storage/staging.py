"""Guards outputs that belong together, or that other code writes, such as a user's own `Task.predict`."""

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
    """Yield a stand-in for this file or folder. What is written to it and beside it then takes its place.

    A failure leaves nothing or, with `keep_finished`, the files of an output folder that were whole by then.
    """
    if is_folder := destination.is_dir():
        destination = destination.resolve() if destination.name in ("", "..") else destination
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=PARTIAL, dir=destination if is_folder else destination.parent
    ) as name:
        staging = Path(name).absolute()
        stand_in = staging / destination.name
        if is_folder:
            stand_in.mkdir()
        try:
            yield stand_in
        except BaseException:
            with suppress(OSError, UserError):
                _deliver(_finished(stand_in) if keep_finished else [], staging, destination.parent)
            raise
        _deliver(sorted(staging.rglob("*")), staging, destination.parent)


def _finished(folder: Path) -> list[Path]:
    """List what a failed task had finished in its output folder: the latest file may be cut short."""
    times = {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}
    latest = max(times.values(), default=0)
    return [path for path, time in times.items() if time < latest or has_receipt(path)]


def _deliver(paths: list[Path], staging: Path, folder: Path) -> None:
    """Move all of these paths from `staging` into `folder` or, if a file is in the way, none."""
    places = {path: folder / path.relative_to(staging) for path in paths}
    for path, place in places.items():
        if not (path.is_dir() and place.is_dir()):
            check_output(place)
    for path, place in places.items():
        if path.is_symlink():
            if not os.path.lexists(place):
                shutil.move(path, place)
        elif path.is_dir():
            place.mkdir(exist_ok=True)
        else:
            with atomic_write(place) as partial:
                shutil.move(path, partial)
