"""Refuses held-out sets that share footage with the training set, since their score would be false.

A data set takes part by defining `sources()`, which yields what its samples are read from: the path of a file
or folder that is used whole, or a pair of a path and a `range` of its frames.
"""

import bisect
import hashlib
import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import Any

from ds_train.data.loader import Samples
from ds_train.errors import UserError
from ds_train.heartbeat import heartbeat
from ds_train.storage.digests import digest_of

Source = str | os.PathLike[str] | tuple[str | os.PathLike[str], range]

ALL_FRAMES = range(sys.maxsize)
MAX_EXAMPLES = 4
BLOCK_BYTES = 4096  # `_sampled_hash` reads blocks of this size.


@dataclass(slots=True)
class _FileUse:
    """One file or folder, and the ranges of its frames (`parts`) that a data set reads."""

    path: Path
    is_folder: bool
    size: int
    """In bytes, or 0 if it is not a regular file."""
    parts: list[range] = field(default_factory=list)


_FileUses = dict[tuple[int, int], _FileUse]
"""All that a data set reads. The key is the device and inode, which all links to a file share."""


def check_disjoint(datasets: Mapping[str, Samples]) -> None:
    """Raise `UserError` if "val" or "test" reads frames that "train" reads too, or exact copies of them."""
    checked: dict[str, Any] = {split: data for split, data in datasets.items() if hasattr(data, "sources")}
    if "train" not in checked or len(checked) == 1:
        return
    training = _uses_by_file(checked.pop("train").sources())
    for split, dataset in checked.items():
        held_out = _uses_by_file(dataset.sources())
        shared = [
            _describe(use, training[inode], frames, "is")
            for inode, use in held_out.items()
            if inode in training and (frames := _shared_frames(use.parts, training[inode].parts))
        ]
        # Proving that a file is a copy means reading all of it, so stop once there are enough examples.
        overlaps = shared or _find_copies(held_out.values(), training.values())
        if examples := list(itertools.islice(overlaps, MAX_EXAMPLES)):
            more = [f"and {len(shared) - MAX_EXAMPLES} more."] if shared[MAX_EXAMPLES:] else []
            heading = f"data.{split} overlaps data.train, so its score would be false:"
            raise UserError(
                "\n  ".join([heading, *examples, *more])
                + "\nGive each set files of its own, give both the same root and val_share, or give each its "
                "own span of a recording. If the overlap is meant, set data.allow_overlap=True."
            )


def _uses_by_file(sources: Iterable[Source]) -> _FileUses:
    """Group a data set's sources by file, and merge the frame ranges of each file."""
    uses: _FileUses = {}
    pairs = (source if isinstance(source, tuple) else (source, ALL_FRAMES) for source in sources)
    for name, group in itertools.groupby(pairs, key=lambda pair: pair[0]):
        heartbeat()
        with suppress(OSError):  # A missing file is reported later, when a sample is read from it.
            status = (path := Path(name)).stat()
            use = _FileUse(path, S_ISDIR(status.st_mode), status.st_size if S_ISREG(status.st_mode) else 0)
            uses.setdefault((status.st_dev, status.st_ino), use).parts.extend(part for _, part in group)
    for use in uses.values():
        use.parts = _merged(use.parts)
    return uses


def _merged(parts: Iterable[range]) -> list[range]:
    """Return the same frames as sorted ranges that neither overlap nor touch."""
    merged: list[range] = []
    for part in sorted(filter(None, parts), key=lambda part: part.start):
        if merged and part.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, part.stop))
        else:
            merged.append(range(part.start, part.stop))
    return merged


def _shared_frames(parts: list[range], merged: list[range]) -> range | None:
    """Return the first range of frames that both lists hold, or None. `merged` comes from `_merged`."""
    for part in parts:
        index = bisect.bisect_right(merged, part.start, key=lambda other: other.stop)
        if index < len(merged) and merged[index].start < part.stop:
            return range(max(part.start, merged[index].start), min(part.stop, merged[index].stop))
    return None


def _describe(held_out: _FileUse, training: _FileUse, frames: range, relation: str) -> str:
    """Return a sentence that names an overlap. `relation` is its verb, such as "is a copy of"."""
    frame_note = "" if frames.stop == ALL_FRAMES.stop else f" (frames {frames.start} to {frames.stop - 1})"
    if held_out.path == training.path:
        return f"{held_out.path} is in both{frame_note}."
    return f"{held_out.path} {relation} training's {training.path}{frame_note}."


def _find_copies(
    held_out: Iterable[_FileUse], training: Collection[_FileUse], depth: int = 0
) -> Iterator[str]:
    """Yield a sentence for each held-out file whose frames training reads from an exact copy.

    Files are compared by size, then by a few blocks, then by all their bytes. Each comparison costs more than
    the last, and is made only for the files that still match. These files have passed `depth` comparisons.
    """
    comparisons = [_size_key, _sampled_hash, _full_hash]
    frames = _merged(part for use in training for part in use.parts)
    if not (candidates := [use for use in held_out if _shared_frames(use.parts, frames)]):
        return
    if depth == len(comparisons):
        for use, other in itertools.product(candidates, training):
            if shared := _shared_frames(use.parts, other.parts):
                yield _describe(use, other, shared, "is a copy of")
        return
    held_out_groups = _grouped(candidates, comparisons[depth])
    for key, group in _grouped(training, comparisons[depth]).items():
        if key in held_out_groups:
            yield from _find_copies(held_out_groups[key], group, depth + 1)


def _grouped(
    uses: Iterable[_FileUse], key_of: Callable[[_FileUse], Hashable]
) -> dict[Hashable, list[_FileUse]]:
    """Group files by a key, leaving out those that are empty or cannot be read."""
    groups = defaultdict(list)
    for use in uses:
        heartbeat()
        with suppress(OSError):
            if key := key_of(use):
                groups[key].append(use)
    return groups


def _files(use: _FileUse) -> list[str]:
    """List the file itself, or all files below the folder that are not hidden."""
    if not use.is_folder:
        return [str(use.path)]
    files = ((folder, name) for folder, _, names in os.walk(use.path) for name in names)
    return sorted(f"{folder}/{name}" for folder, name in files if not name.startswith("."))


def _size_key(use: _FileUse) -> int:
    """Return a file's size, or a folder's number of files, negated so that it never equals a size."""
    return -len(_files(use)) if use.is_folder else use.size


def _sampled_hash(use: _FileUse) -> bytes:
    """Hash three blocks of a file, or of the middle file of a folder."""
    files, digest = _files(use), hashlib.sha256()
    with Path(files[len(files) // 2]).open("rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        for offset in (0, size // 2, max(0, size - BLOCK_BYTES)):
            digest.update(os.pread(file.fileno(), BLOCK_BYTES, offset))
    return digest.digest()


def _full_hash(use: _FileUse) -> str:
    """Hash every byte of a file, or of a folder's files."""
    return digest_of(map(Path, _files(use)))
