"""Writes the files of a checkpoint, and commits them in one step."""

import os
import shutil
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from torch import Tensor

from ds_train.checkpoint.manifest import NAME, FileEntry, Progress, read_manifest
from ds_train.storage.tensor_files import Layout, blocks, file_order, header


@dataclass(frozen=True)
class Range:
    """`values` are the elements from `start` on of the flattened tensor `key`, whose whole has `shape`."""

    key: str
    shape: tuple[int, ...]
    start: int
    values: Tensor


def write_ranges(path: Path, ranges: Sequence[Range]) -> FileEntry:
    values = {each.key: each.values for each in ranges}
    layouts = {key: Layout.of(tensor) for key, tensor in values.items()}
    start = header(layouts, {each.key: str(each.start) for each in ranges})
    return write_synced(path, chain([start], *(blocks(values[key]) for key in file_order(layouts))))


def write_synced(path: Path, content: Iterable[bytes | memoryview]) -> FileEntry:
    checksum = size = 0
    with path.open("wb") as file:
        for block in content:
            file.write(block)
            checksum, size = zlib.crc32(block, checksum), size + len(block)
        file.flush()
        os.fsync(file.fileno())
    return FileEntry(bytes=size, crc32=checksum)


def commit(staging: Path, path: Path) -> None:
    """Until the rename no reader sees the folder, and after it every file is on the disk."""
    _sync_names(staging)
    staging.rename(path)  # It replaces an empty folder, and fails at any other.
    _sync_names(path.parent)


def amend_progress(path: Path, progress: Progress) -> None:
    """Note in a checkpoint that its step's evaluation has been made up for."""
    if not (manifest := read_manifest(path)).progress.reported and progress.reported:
        manifest.progress = progress
        write_synced(path / f".{NAME}", [manifest.to_bytes()])
        (path / f".{NAME}").replace(path / NAME)


def remove(path: Path) -> None:
    """Renamed first, so that a kill leaves no half of it under its name."""
    shutil.rmtree(path.rename(path.with_name(f".{path.name}.removed")))


def _sync_names(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
