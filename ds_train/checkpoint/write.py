"""Writes, renames and removes a checkpoint's files so that a crash leaves no half of one in view."""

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
    """Consecutive elements of a flattened tensor.

    `values` begins at element `start` of the tensor `key`. `shape` is that of the whole tensor.
    """

    key: str
    shape: tuple[int, ...]
    start: int
    values: Tensor


def write_ranges(path: Path, ranges: Sequence[Range]) -> FileEntry:
    """Write ranges as one safetensors file, whose metadata has the start of each."""
    values = {part.key: part.values for part in ranges}
    layouts = {key: Layout.of(tensor) for key, tensor in values.items()}
    head = header(layouts, {part.key: str(part.start) for part in ranges})
    return write_synced(path, chain([head], *(blocks(values[key]) for key in file_order(layouts))))


def write_synced(path: Path, content: Iterable[bytes | memoryview]) -> FileEntry:
    """Write a file and sync it to the disk. Return its size and checksum."""
    checksum = 0
    with path.open("wb") as file:
        for block in content:
            file.write(block)
            checksum = zlib.crc32(block, checksum)
        file.flush()
        os.fsync(file.fileno())
        return FileEntry(bytes=file.tell(), crc32=checksum)


def commit(staging: Path, path: Path) -> None:
    """Rename the finished folder `staging` to `path`, so that readers see all of its files or none."""
    _sync_folder(staging)
    staging.rename(path)  # This replaces an empty folder, and fails if `path` holds anything.
    _sync_folder(path.parent)


def amend_progress(path: Path, progress: Progress) -> None:
    """Update a checkpoint that was saved before its step's evaluation, once that evaluation is done."""
    if not (manifest := read_manifest(path)).progress.reported and progress.reported:
        manifest.progress = progress
        write_synced(path / f".{NAME}", [manifest.to_bytes()])
        (path / f".{NAME}").replace(path / NAME)


def remove(path: Path) -> None:
    """Delete a checkpoint. It is first renamed, so that a killed job leaves no half of it under its name."""
    shutil.rmtree(path.rename(path.with_name(f".{path.name}.removed")))


def _sync_folder(folder: Path) -> None:
    """Sync a folder's list of entries to the disk, so that new and renamed files survive a crash."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
