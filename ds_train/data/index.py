"""What is known of each recording, kept in a cache so that it is found out once.

A root's cache is a journal with one line for each recording, of which the last counts. So work that was
interrupted is kept, and the data's own folder is never written.
"""

import dataclasses
import fcntl
import hashlib
import json
import logging
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISDIR
from typing import Any, BinaryIO

import av

from ds_train.data.finding import base_of, shown_name
from ds_train.data.media import frame_array
from ds_train.data.media.frame_array import FrameArray
from ds_train.data.media.frame_folder import FrameFolder, is_picture
from ds_train.data.media.recording import Inaccessible, Recording, VideoInfo, os_errors_explained
from ds_train.data.media.video import Video
from ds_train.data.notices import warn_once
from ds_train.data.progress import with_progress
from ds_train.errors import Unreadable
from ds_train.storage.cache import cache_folder
from ds_train.storage.workers import PATIENCE_SECONDS, WorkerDied, in_parallel

log = logging.getLogger(__name__)

VERSION = 2
"""Raise it when an entry's fields or their meaning change. Caches of other versions are ignored."""
KINDS: dict[str, type[Recording]] = {kind.__name__: kind for kind in (Video, FrameFolder, FrameArray)}
STARTED = time.time()


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    version: list[int]
    """The size and the time of the last change; for a folder, also a checksum of those of its pictures."""
    fields: dict[str, Any] | None = None
    problem: str | None = None
    failed_at: float | None = None
    """Set if the problem may pass. The next job tries again, but not the other ranks of this one."""

    def recording(self, base: Path) -> Recording:
        fields = dict(self.fields or {})
        return KINDS[fields.pop("kind")](base / self.name, VideoInfo(**fields.pop("info")), **fields)

    def to_line(self) -> bytes:
        data = json.dumps([getattr(self, each) for each in self.__slots__], separators=(",", ":")).encode()
        return b"%08x %s\n" % (zlib.crc32(data), data)

    @classmethod
    def from_line(cls, line: bytes) -> "Entry | None":
        """None for one that was cut off or damaged."""
        data = line[9:].rstrip(b"\n")
        return cls(*json.loads(data)) if data and line[:8] == b"%08x" % zlib.crc32(data) else None


def load_index(
    root: Path,
    names: Sequence[str],
    *,
    jobs: int | None = None,
    patience: float = PATIENCE_SECONDS,
    warn: bool = True,
) -> list[Entry]:
    """An entry for each name. One process examines what is new or changed, while others wait for it.

    With `warn`, the recordings' warnings are logged.
    """
    base, identity = base_of(root), f"{root.resolve()!a} {VERSION} {av.__version__}"
    path = cache_folder() / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.index"
    versions = {name: _version(base / name) for name in names}
    if _stale(entries := _read(path), versions):
        with ExitStack() as stack:
            journal = _take_turn(path, stack)
            entries = _read(path)
            if stale := _stale(entries, versions):
                work = in_parallel(lambda name: _examine(base / name), stale, jobs, patience)
                for name, result in with_progress(
                    stack.enter_context(closing(work)), len(stale), f"Indexing {root}"
                ):
                    lost = isinstance(result, WorkerDied)
                    found = {"problem": result.reason, "failed_at": time.time()} if lost else result
                    entries[name] = Entry(name, versions[name], **found)
                    journal = _append(journal, entries[name], path)
                _compact(path, entries)
    chosen = [entries[name] for name in names]
    if warn:
        lines = [
            f"{shown_name(root, entry.name)} {warning}."
            for entry in chosen
            for warning in (entry.fields or {}).get("warnings", [])
        ]
        warn_once(f"Some recordings in {root} are used, but need a look:", lines)
    return chosen


def _version(path: Path) -> list[int]:
    try:
        status = path.stat()
        version = [status.st_size, status.st_mtime_ns]
        return [*version, _pictures_checksum(path)] if S_ISDIR(status.st_mode) else version
    except OSError:
        return []


def _pictures_checksum(folder: Path) -> int:
    """Sum the sizes and times of a folder's pictures. Overwriting one leaves the folder's time as it is."""
    with os.scandir(folder) as entries:
        statuses = (entry.stat() for entry in entries if is_picture(entry.name) and entry.is_file())
        return sum(status.st_size + status.st_mtime_ns for status in statuses) % 2**63


def _stale(entries: dict[str, Entry], versions: dict[str, list[int]]) -> list[str]:
    return [
        name
        for name, version in versions.items()
        if (entry := entries.get(name)) is None
        or entry.version != version
        or (entry.failed_at or STARTED) < STARTED
    ]


def kind_of(path: Path) -> type[Recording]:
    """Return the class that reads a path."""
    with os_errors_explained(path):
        is_array = path.name.lower().endswith(frame_array.SUFFIXES)
        return FrameFolder if path.is_dir() else FrameArray if is_array else Video


def open_recording(path: Path, *, assume_bt709: bool = True) -> Recording:
    """Examine one of any kind without the cache, and log its warnings."""
    with os_errors_explained(path):
        recording = kind_of(path).examine(path)
    for warning in recording.warnings:
        log.warning("%s %s.", path, warning)
    return recording.assuming_bt709(assume_bt709)


def _examine(path: Path) -> dict[str, Any]:
    try:
        with os_errors_explained(path):
            fields = dataclasses.asdict(recording := kind_of(path).examine(path))
    except Unreadable as error:
        return {
            "problem": error.reason,
            "failed_at": time.time() if isinstance(error, Inaccessible) else None,
        }
    del fields["path"]
    return {"fields": {"kind": type(recording).__name__, **fields}}


def _read(path: Path) -> dict[str, Entry]:
    return {entry.name: entry for entry in map(Entry.from_line, _lines(path)) if entry}


def _lines(path: Path) -> Iterator[bytes]:
    with suppress(OSError), path.open("rb") as file:
        yield from file


def _take_turn(path: Path, stack: ExitStack) -> BinaryIO | None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = stack.enter_context(path.with_suffix(".lock").open("ab"))
        with suppress(OSError):  # Where the file system has no locks, each process does the work itself.
            fcntl.lockf(lock, fcntl.LOCK_EX)
        journal = stack.enter_context(path.open("ab", buffering=0))
        journal.write(b"\n")  # A killed process may have left half a line.
    except OSError as error:
        _warn_unwritable(path, error)
        return None
    return journal


def _append(journal: BinaryIO | None, entry: Entry, path: Path) -> BinaryIO | None:
    try:
        if journal:
            journal.write(entry.to_line())
    except OSError as error:
        _warn_unwritable(path, error)
        return None
    return journal


def _warn_unwritable(path: Path, error: OSError) -> None:
    log.warning(
        "The index cannot be kept in %s (%s), so each job builds it anew. Set DS_TRAIN_CACHE to move it.",
        path.parent,
        error.strerror,
    )


def _compact(path: Path, entries: dict[str, Entry]) -> None:
    if sum(1 for _ in _lines(path)) > 2 * len(entries) + 100:
        with suppress(OSError):
            (staged := path.with_suffix(".partial")).write_bytes(
                b"".join(map(Entry.to_line, entries.values()))
            )
            staged.replace(path)
