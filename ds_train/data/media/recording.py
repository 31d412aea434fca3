"""Defines `Recording`, the interface of video files, folders of frames and HDF5 arrays.

It also has the limits and the picture operations that those three share. A picture is a frame as a player
shows it: upright, uint8 RGB, and of shape (H, W, 3).
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ds_train.errors import Unreadable
from ds_train.storage.workers import report_alive

MAX_SIDE = 8192
MAX_FRAMES = 5_000_000  # That is 46 hours at 30 frames per second.
DEFAULT_FPS = 25
"""The frame rate at which a recording that has none is written."""
DARK_LEVEL = 32  # On this scale of 0 to 255, 12-bit data that is stored in 16 bits stays below 16.
NEARLY_BLACK = (
    "has 16-bit frames that are nearly black, as 10-bit or 12-bit data is when stored so. "
    "Scale the values to the whole range"
)

Size = tuple[int, int]
"""Height and width."""


@dataclass(frozen=True)
class VideoInfo:
    """A recording's length, size and frame rate.

    `width` and `height` are as displayed. `fps` is the mean rate, or 0 if the recording has none.
    """

    frames: int
    width: int
    height: int
    fps: float

    @property
    def duration(self) -> float:
        """Return the length in seconds, or 0 if there is no frame rate."""
        return self.frames / self.fps if self.fps else 0.0

    def size_with_short_side(self, short_side: int | None) -> Size:
        """Return the size (H, W) with this short side and the same aspect ratio. None keeps the size."""
        scale = short_side / min(self.height, self.width) if short_side else 1
        return round(self.height * scale), round(self.width * scale)

    def fitted(self, frame_size: Size, size: Size) -> Size:
        """Return the size to scale a frame to, when the recording is read at `size`.

        That is `size` itself unless `frame_size` has another aspect ratio than the recording. Such a frame
        gets the largest size that fits inside `size` without further distortion.
        """
        ratios = frame_size[0] / self.height, frame_size[1] / self.width
        height, width = size[0] * ratios[0] / max(ratios), size[1] * ratios[1] / max(ratios)
        return max(1, round(height)), max(1, round(width))


@dataclass(frozen=True)
class Recording(ABC):
    """A sequence of frames that can be read by number.

    A subclass adds the fields that it needs to read quickly. The index cache stores them, so they must be
    values that JSON can hold.
    """

    path: Path
    info: VideoInfo
    warnings: list[str] = field(default_factory=list, kw_only=True)
    """Flaws that do not prevent its use. Each is the rest of a sentence that starts with its name."""

    @classmethod
    @abstractmethod
    def examine(cls, path: Path) -> Self:
        """Inspect the recording at `path` and return it, or raise `Unreadable`."""

    @classmethod
    def recall(cls, path: Path) -> Self:
        """Return what `examine` does, from a cache in memory if the recording has not changed."""
        with os_errors_explained(path):
            status = path.stat()
            key = cls, path.absolute(), status.st_size, status.st_mtime_ns
            if _examine_cached(*key).is_outdated():
                _examine_cached.cache_clear()
            return cast(Self, _examine_cached(*key))

    def is_outdated(self) -> bool:
        """Tell whether the recording has changed in a way that its size and modification time miss."""
        return False

    def assuming_bt709(self, assume_bt709: bool) -> Self:
        """Return the recording, set to assume the colour matrix BT.709 or not.

        That affects only HD videos that name no colour matrix, which is what converts their pixels to RGB.
        """
        return self

    @abstractmethod
    def pictures(self, wanted: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        """Yield these frames as uint8 RGB (H, W, 3) of this size. The numbers must be increasing."""

    def times(self) -> np.ndarray:
        """Return when each frame appears, in seconds after the first. `info.fps` must not be 0."""
        return np.arange(self.info.frames) / self.info.fps

    def notes(self) -> list[str]:
        """Return remarks on how the recording is read, which `ds-train scan` shows."""
        return []

    def read(self, indices: Iterable[int], size: Size | None = None) -> Tensor:
        """Return frames as uint8 RGB (T, H, W, 3). The indices may repeat, and come in any order."""
        numbers = np.array([operator.index(index) for index in indices], dtype=np.int64)
        last = self.info.frames - 1
        if (outside := numbers[(numbers < 0) | (numbers > last)]).size:
            raise IndexError(f"{self.path} has frames 0 to {last}, and no frame {outside[0]}.")
        size = size or (self.info.height, self.info.width)
        if np.shape(size) != (2,):
            raise TypeError(f"size={size!r} must be a height and a width, such as (256, 256).")
        if not 0 < min(size) <= max(size) <= MAX_SIDE:
            raise Unreadable(self.path, f"cannot be resized to {size}: each side must be 1 to {MAX_SIDE}")
        clip = np.empty((len(numbers), *size, 3), dtype=np.uint8)
        if wanted := np.unique(numbers).tolist():
            for number, picture in zip(wanted, self.stream(size, wanted), strict=True):
                clip[numbers == number] = picture
        return torch.from_numpy(clip)

    def stream(self, size: Size, wanted: Sequence[int] | None = None) -> Iterator[np.ndarray]:
        """Yield these `pictures`, or all, while reporting progress and explaining any `OSError`."""
        with os_errors_explained(self.path):
            for picture in self.pictures(range(self.info.frames) if wanted is None else wanted, size):
                report_alive()
                yield picture

    def is_nearly_black(self) -> bool:
        """Tell whether the first, middle and last frames are all dark, but for a sensor's few hot pixels."""
        with suppress(Unreadable):  # Damage is reported later, when that frame is read.
            pictures = self.pictures(frames_to_check(self.info.frames), (self.info.height, self.info.width))
            return all((picture >= DARK_LEVEL).mean() < 0.001 for picture in pictures)
        return False


@functools.lru_cache(maxsize=1024)
def _examine_cached(kind: type[Recording], path: Path, *_version: int) -> Recording:
    """Examine a recording. `_version` only makes a changed file miss the cache."""
    return kind.examine(path)


class Inaccessible(Unreadable):
    """A read error for which the system is at fault and not the content, so a retry may succeed."""


@contextmanager
def os_errors_explained(path: Path) -> Iterator[None]:
    """Turn an `OSError` inside this context into an `Inaccessible` error that names `path`."""
    try:
        yield
    except FileNotFoundError:
        raise Inaccessible(path, "does not exist") from None
    except OSError as error:
        raise Inaccessible(path, f"cannot be read: {error.strerror or error}") from None


def check_limits(path: Path, frames: int, width: int, height: int) -> None:
    """Raise `Unreadable` if a recording has too many frames, or frames that are too large."""
    if max(width, height) > MAX_SIDE:
        raise Unreadable(
            path, f"is {width}x{height}, and the limit is {MAX_SIDE} pixels a side. Scale it down"
        )
    if frames > MAX_FRAMES:
        raise Unreadable(path, f"has more than {MAX_FRAMES:,} frames, which is the limit. Cut it into parts")


def resized(image: Image.Image, size: Size) -> np.ndarray:
    """Return an image as uint8 RGB (H, W, 3) of this size, with black behind transparent pixels."""
    return np.asarray(over_black(image).resize(size[::-1], Image.Resampling.BILINEAR))


def over_black(image: Image.Image) -> Image.Image:
    """Return a picture as RGB, with black behind its transparent pixels, whatever colour they hide."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("RGB")


def letterboxed(picture: np.ndarray, size: Size) -> np.ndarray:
    """Centre a picture (H, W, 3) between black bars, if it is smaller than `size`."""
    rows, columns = size[0] - picture.shape[0], size[1] - picture.shape[1]
    bars = [(margin // 2, margin - margin // 2) for margin in (rows, columns, 0)]
    return np.pad(picture, bars) if rows or columns else picture


def frames_to_check(frames: int) -> list[int]:
    """Return the numbers of the first, the middle and the last frame."""
    return sorted({0, frames // 2, frames - 1})
