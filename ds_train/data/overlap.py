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
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import Any

from ds_train.data.loader import Samples
from ds_train.errors import UserError

Source = str | os.PathLike[str] | tuple[str | os.PathLike[str], range]

WHOLE = range(sys.maxsize)
EXAMPLES = 4
BLOCK_BYTES = 4096


@dataclass(slots=True)
class _Use:
    """The parts of one file or folder that a data set reads."""

    path: Path
    is_folder: bool
    size: int
    parts: list[range] = field(default_factory=list)


_Uses = dict[tuple[int, int], _Use]
"""By device and inode, which all links to a file share."""


def check_disjoint(datasets: Mapping[str, Samples]) -> None:
    """Raise `UserError` if "val" or "test" reads frames that "train" reads too, or exact copies of them."""
    told: dict[str, Any] = {split: data for split, data in datasets.items() if hasattr(data, "sources")}
    if "train" not in told or len(told) == 1:
        return
    training = _uses(told.pop("train").sources())
    for split, dataset in told.items():
        held_out = _uses(dataset.sources())
        shared = [
            _describe(use, training[identity], frames, "is")
            for identity, use in held_out.items()
            if identity in training and (frames := _shared_frames(use.parts, training[identity].parts))
        ]
        # To prove a copy takes reading all of it, so only as many are proved as are shown.
        examples = shared[:EXAMPLES] or list(itertools.islice(_copies(held_out, training), EXAMPLES))
        if examples:
            more = [f"and {len(shared) - EXAMPLES} more."] if shared[EXAMPLES:] else []
            raise UserError(
                "\n  ".join(
                    [f"data.{split} overlaps data.train, so its score would be false:", *examples, *more]
                )
                + "\nGive each set files of its own, give both the same root and val_share, or give each its "
                "own span of a recording. If the overlap is meant, set data.allow_overlap=True."
            )


def _uses(sources: Iterable[Source]) -> _Uses:
    uses: _Uses = {}
    pairs = (source if isinstance(source, tuple) else (source, WHOLE) for source in sources)
    for name, group in itertools.groupby(pairs, key=lambda pair: pair[0]):
        with suppress(OSError):  # A file that is gone is named by the read that misses it.
            status = (path := Path(name)).stat()
            use = _Use(path, S_ISDIR(status.st_mode), status.st_size if S_ISREG(status.st_mode) else 0)
            uses.setdefault((status.st_dev, status.st_ino), use).parts.extend(part for _, part in group)
    for use in uses.values():
        use.parts = _merged(use.parts)
    return uses


def _merged(parts: Iterable[range]) -> list[range]:
    """Return the same frames as rising ranges that do not touch."""
    merged: list[range] = []
    for part in sorted(filter(None, parts), key=lambda part: part.start):
        if merged and part.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, part.stop))
        else:
            merged.append(range(part.start, part.stop))
    return merged


def _shared_frames(parts: list[range], merged: list[range]) -> range | None:
    """Return the first run of frames that both have."""
    for part in parts:
        place = bisect.bisect_right(merged, part.start, key=lambda other: other.stop)
        if place < len(merged) and merged[place].start < part.stop:
            return range(max(part.start, merged[place].start), min(part.stop, merged[place].stop))
    return None


def _describe(held_out: _Use, training: _Use, frames: range, relation: str) -> str:
    which = "" if frames.stop == WHOLE.stop else f" (frames {frames.start} to {frames.stop - 1})"
    if held_out.path == training.path:
        return f"{held_out.path} is in both{which}."
    return f"{held_out.path} {relation} training's {training.path}{which}."


def _copies(held_out: _Uses, training: _Uses) -> Iterator[str]:
    """Describe the held-out files that have a copy in training. Each test is dearer than the one before."""
    tests = [_extent, _sample, _digest]

    def matches(ours: list[_Use], theirs: list[_Use], depth: int) -> Iterator[str]:
        frames = _merged(part for use in theirs for part in use.parts)
        if not (ours := [use for use in ours if _shared_frames(use.parts, frames)]):
            return
        if depth == len(tests):
            for use, other in itertools.product(ours, theirs):
                if shared := _shared_frames(use.parts, other.parts):
                    yield _describe(use, other, shared, "is a copy of")
            return
        wanted = _grouped(ours, tests[depth])
        for key, group in _grouped(theirs, tests[depth]).items():
            if key in wanted:
                yield from matches(wanted[key], group, depth + 1)

    return matches(list(held_out.values()), list(training.values()), 0)


def _grouped(uses: list[_Use], key_of: Callable[[_Use], Hashable]) -> dict[Hashable, list[_Use]]:
    """Group by a key, leaving out what is empty or cannot be read."""
    groups = defaultdict(list)
    for use in uses:
        with suppress(OSError):
            if key := key_of(use):
                groups[key].append(use)
    return groups


def _files(use: _Use) -> list[str]:
    if not use.is_folder:
        return [str(use.path)]
    walk = os.walk(use.path)
    return sorted(
        f"{folder}/{name}" for folder, _, names in walk for name in names if not name.startswith(".")
    )


def _extent(use: _Use) -> int:
    """Return a file's size, or minus the number of a folder's files."""
    return -len(_files(use)) if use.is_folder else use.size


def _sample(use: _Use) -> bytes:
    """Hash three blocks of a file, or of the middle file of a folder."""
    files, digest = _files(use), hashlib.sha256()
    with Path(files[len(files) // 2]).open("rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        for place in (0, size // 2, max(0, size - BLOCK_BYTES)):
            digest.update(os.pread(file.fileno(), BLOCK_BYTES, place))
    return digest.digest()


def _digest(use: _Use) -> bytes:
    """Hash all of a file, or of a folder's files."""
    digest = hashlib.sha256()
    for name in _files(use):
        with Path(name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.digest()
