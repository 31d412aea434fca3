"""Reads HDF5 files that hold a recording as one uint8 array."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Self

import h5py
import numpy as np
from PIL import Image

from ds_train.data.media.recording import Recording, Size, VideoInfo, check_limits, frames_to_check, resized
from ds_train.errors import Unreadable, first_few

SUFFIXES = (".h5", ".hdf5")
CHANNELS = (1, 3, 4)  # These are grey, RGB and RGBA.
# h5py's default chunks span many frames. Without a large cache, each frame would decompress them again.
CHUNK_CACHE_BYTES = 256 << 20


@dataclass(frozen=True)
class FrameArray(Recording):
    """A recording stored as an HDF5 array of shape (T, H, W, C), (T, C, H, W) or (T, H, W)."""

    name: str
    """The array's name in the file."""
    channels_first: bool
    """Whether the shape is (T, C, H, W)."""
    has_alpha: bool
    """Whether a fourth channel holds transparency."""

    @classmethod
    def examine(cls, path: Path) -> Self:
        with _open_hdf5(path) as file:
            array = file[name := _find_array(path, file)]
            shape, rate = array.shape, array.attrs.get("fps", file.attrs.get("fps"))
            channels_first = len(shape) == 4 and shape[3] not in CHANNELS
            if array.dtype != np.uint8:
                raise Unreadable(path, f"holds {array.dtype}, whose range is unknown. Store frames as uint8")
            if 0 in shape or (channels_first and shape[1] not in CHANNELS):
                raise Unreadable(path, f"holds an array of shape {shape}, not (frames, height, width, 3)")
            height, width = shape[2:] if channels_first else shape[1:3]
            check_limits(path, shape[0], width, height)
            fps = float(rate) if isinstance(rate, Real) and 0 < float(rate) < math.inf else 0
            has_four_channels = len(shape) == 4 and shape[1 if channels_first else 3] == 4
            # A fourth channel that is 0 throughout is padding, and not transparency.
            sampled = (_frame(array, number, channels_first) for number in frames_to_check(shape[0]))
            has_alpha = has_four_channels and any(frame[..., 3].any() for frame in sampled)
            return cls(path, VideoInfo(shape[0], width, height, fps), name, channels_first, has_alpha)

    def notes(self) -> list[str]:
        return ["a fourth channel, read as alpha"] if self.has_alpha else []

    def pictures(self, wanted: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        with _open_hdf5(self.path) as file:
            if (array := file.get(self.name)) is None or len(array) != self.info.frames:
                raise Unreadable(self.path, "has changed since it was indexed")
            for number in wanted:
                frame = _frame(array, number, self.channels_first)[..., : 4 if self.has_alpha else 3]
                yield resized(Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame), size)


def _frame(array: h5py.Dataset, number: int, channels_first: bool) -> np.ndarray:
    """Return one frame as (H, W, C)."""
    return np.atleast_3d(np.moveaxis(array[number], 0, 2) if channels_first else array[number])


@contextmanager
def _open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open an HDF5 file for reading, and raise `Unreadable` if its content is at fault."""
    try:
        with h5py.File(path, "r", locking=False, rdcc_nbytes=CHUNK_CACHE_BYTES) as file:
            yield file
    except OSError as error:
        if error.errno:
            raise
        raise Unreadable(path, f"cannot be read as HDF5: {error}") from None


def _find_array(path: Path, file: h5py.File) -> str:
    """Return the name of the file's only array of 3 or 4 axes, or of the array called "frames"."""
    names: list[str] = list(file)  # `visit` alone would miss links.
    file.visit(names.append)
    names = [name for name in dict.fromkeys(names) if getattr(file.get(name), "ndim", 0) in (3, 4)]
    if len(chosen := [name for name in names if name.lower() == "frames"] or names) == 1:
        return chosen[0]
    found = f"several arrays ({first_few(names)})" if names else "no array of 3 or 4 axes"
    raise Unreadable(path, f'holds {found}. Store the frames under the name "frames"')
