"""The public functions that read one recording: a video, a folder of numbered pictures or an HDF5 file."""

import os
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from ds_train.data.index import kind_of
from ds_train.data.media.recording import Recording, Size, VideoInfo


def probe(path: str | os.PathLike[str]) -> VideoInfo:
    """Return a recording's number of frames, displayed size, frame rate and duration."""
    return _open_cached(Path(path)).info


def read_frames(
    path: str | os.PathLike[str],
    indices: Iterable[int],
    *,
    size: Size | None = None,
    assume_bt709: bool = True,
) -> Tensor:
    """Return frames as a player shows them: uint8 RGB (T, H, W, 3), resized to `size` (H, W) if given."""
    return _open_cached(Path(path)).assuming_bt709(assume_bt709).read(indices, size)


def _open_cached(path: Path) -> Recording:
    return kind_of(path).recall(path)
