"""What every kind of recording offers."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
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
MAX_FRAMES = 5_000_000  # 46 hours at 30 frames per second.
DEFAULT_FPS = 25
"""At which a recording without a rate is written."""
DARK_LEVEL = 32  # Of 255. 12-bit data in 16 bits stays below 16.
NEARLY_BLACK = (
    "has 16-bit frames that are nearly black, as 10-bit or 12-bit data is when stored so. "
    "Scale the values to the whole range"
)

Size = tuple[int, int]
"""Height and width."""


@dataclass(frozen=True)
class VideoInfo:
    """`width` and `height` are as displayed. `fps` is the mean rate, or 0 where a recording has none."""

    frames: int
    width: int
    height: int
    fps: float

    @property
    def duration(self) -> float:
        """In seconds."""
        return self.frames / self.fps if self.fps else 0.0

    def size_for(self, short_side: int | None) -> Size:
        zoom = short_side / min(self.height, self.width) if short_side else 1
        return round(self.height * zoom), round(self.width * zoom)

    def fitted(self, own: Size, size: Size) -> Size:
        """Return the size for a frame of its `own` to fit unstretched into a picture read at `size`."""
        shares = own[0] / self.height, own[1] / self.width
        height, width = (
            max(1, round(side * share / max(shares))) for side, share in zip(size, shares, strict=True)
        )
        return height, width


@dataclass(frozen=True)
class Recording(ABC):
    """A subclass adds what it must remember to read quickly, as fields that JSON can hold."""

    path: Path
    info: VideoInfo
    warnings: list[str] = field(default_factory=list, kw_only=True)
    """What is amiss with it, though it can be used. Each goes on a sentence that starts with its name."""

    @classmethod
    @abstractmethod
    def examine(cls, path: Path) -> Self:
        """Index it, or raise `Unreadable`."""

    @classmethod
    def recall(cls, path: Path) -> Self:
        """Index it, unless it is among the latest that were, and has not changed."""
        with os_errors_explained(path):
            status = path.stat()
            key = cls, path.absolute(), status.st_size, status.st_mtime_ns
            if _examined(*key).is_outdated():
                _examined.cache_clear()
            return cast(Self, _examined(*key))

    def is_outdated(self) -> bool:
        """Tell whether it has changed in a way that its path's own size and time do not show."""
        return False

    def assuming_bt709(self, assume_bt709: bool) -> Self:
        """Return it with this choice of colour matrix for untagged HD, which only videos can be."""
        return self

    @abstractmethod
    def pictures(self, wanted: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        """uint8 RGB (H, W, 3) for rising frame numbers, one at a time."""

    def times(self) -> np.ndarray:
        """When each frame appears, in seconds after the first. It needs `info.fps`."""
        return np.arange(self.info.frames) / self.info.fps

    def notes(self) -> list[str]:
        """What its owner should know about how it is read."""
        return []

    def read(self, indices: Iterable[int], size: Size | None = None) -> Tensor:
        """uint8 RGB (T, H, W, 3) for any frame numbers in any order."""
        numbers = np.array([operator.index(each) for each in indices], dtype=np.int64)
        if (outside := numbers[(numbers < 0) | (numbers >= self.info.frames)]).size:
            raise IndexError(
                f"{self.path} has frames 0 to {self.info.frames - 1}, and no frame {outside[0]}."
            )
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
        """The `pictures` of these frames, or of all."""
        with os_errors_explained(self.path):
            for picture in self.pictures(range(self.info.frames) if wanted is None else wanted, size):
                report_alive()
                yield picture


@functools.lru_cache(maxsize=1024)
def _examined(kind: type[Recording], path: Path, *_version: int) -> Recording:
    return kind.examine(path)


class Inaccessible(Unreadable):
    """The system is at fault rather than the content, so a later try may succeed."""


@contextmanager
def os_errors_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise Inaccessible(path, "does not exist") from None
    except OSError as error:
        raise Inaccessible(path, f"cannot be read: {error.strerror or error}") from None


def check_limits(path: Path, frames: int, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise Unreadable(
            path, f"is {width}x{height}, and the limit is {MAX_SIDE} pixels a side. Scale it down"
        )
    if frames > MAX_FRAMES:
        raise Unreadable(path, f"has more than {MAX_FRAMES:,} frames, which is the limit. Cut it into parts")


def resized(image: Image.Image, size: Size) -> np.ndarray:
    return np.asarray(over_black(image).resize(size[::-1], Image.Resampling.BILINEAR))


def over_black(image: Image.Image) -> Image.Image:
    """Return a picture as RGB, with black behind its transparent pixels, whatever colour they hide."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("RGB")


def letterboxed(picture: np.ndarray, size: Size) -> np.ndarray:
    """Centre a picture (H, W, 3) between black bars, if it is smaller than `size`."""
    rows, columns = size[0] - picture.shape[0], size[1] - picture.shape[1]
    bars = [(spare // 2, spare - spare // 2) for spare in (rows, columns, 0)]
    return np.pad(picture, bars) if rows or columns else picture


def landmarks(frames: int) -> list[int]:
    """Return the numbers of the first, the middle and the last frame."""
    return sorted({0, frames // 2, frames - 1})


def is_nearly_black(pictures: Iterable[np.ndarray]) -> bool:
    """Tell whether all of these uint8 pictures are dark, but for a sensor's few hot pixels."""
    return all((picture >= DARK_LEVEL).mean() < 0.001 for picture in pictures)
