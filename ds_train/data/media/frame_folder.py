"""Folders of numbered pictures."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ds_train.data.media.recording import Recording, Size, VideoInfo, check_limits, resized
from ds_train.errors import Unreadable

SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
SIDEWAYS = (5, 6, 7, 8)  # Exif orientations.


def sequences(names: Iterable[str]) -> list[list[str]]:
    """Pictures whose names differ only in their numbers, with 2.png before 10.png. One alone is none."""
    found: dict[tuple[str, ...], list[tuple[list[int], str]]] = defaultdict(list)
    for name in names:
        if name.lower().endswith(SUFFIXES) and not name.startswith("."):
            words, numbers = _split(name)
            found[words] += [(numbers, name)] if numbers else []
    return [[name for _, name in sorted(found[words])] for words in sorted(found) if len(found[words]) > 1]


def _split(name: str) -> tuple[tuple[str, ...], list[int]]:
    parts = re.split(r"([0-9]+)", name.rpartition(".")[0].lower())
    return tuple(parts[::2]), list(map(int, parts[1::2]))


def _counts_twice(names: list[str]) -> bool:
    """Whether one number counts videos or cameras, and another frames. The parts of a time are one count."""
    words, numbers = _split(names[0])[0], [tuple(_split(name)[1]) for name in names]
    for cut, word in enumerate(words[1:-1], 1):
        if re.search("[a-z]{2}", word) or (len(words) == 3 and word != "."):
            before, after = {each[:cut] for each in numbers}, {each[cut:] for each in numbers}
            if max(len(before), len(after)) < len(names) and len(after) <= 0.75 * len(names):
                return True
    return False


@dataclass(frozen=True)
class FrameFolder(Recording):
    names: str
    """Joined by slashes, which no name has."""

    @classmethod
    def examine(cls, path: Path) -> Self:
        if not (found := sequences(each.name for each in os.scandir(path))):
            raise Unreadable(path, "holds no numbered pictures")
        if len(found) > 1:
            raise Unreadable(
                path, f"holds more than one sequence ({found[0][0]}, {found[1][0]}). Give each its own folder"
            )
        names = found[0]
        for earlier, later in itertools.pairwise(names):
            if _split(earlier) == _split(later):
                raise Unreadable(path, f"holds one frame twice, as {earlier} and {later}. Remove one")
        if _counts_twice(names):
            raise Unreadable(
                path, f"holds more than one sequence ({names[0]} to {names[-1]}). Give each its own folder"
            )
        with _opened(path / names[0]) as image:
            width, height = image.size
            if image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS:
                width, height = height, width
        check_limits(path, len(names), width, height)
        return cls(path, VideoInfo(len(names), width, height, fps=0), "/".join(names))

    def pictures(self, wanted: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        names = self.names.split("/")
        for number in wanted:
            with _opened(self.path / names[number]) as stored:
                image = ImageOps.exif_transpose(stored)
                if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255.
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                picture = resized(image, size)
            yield picture


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=("BMP", "JPEG", "PNG", "PPM", "TIFF", "WEBP")) as image:
            check_limits(path, 1, *image.size)
            if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
                raise ValueError("the range of its 32-bit pixels is unknown. Store 8 or 16 bits")
            yield image
    except UnidentifiedImageError:
        raise Unreadable(path.parent, f"holds {path.name}, which is not a picture") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise Unreadable(path.parent, f"holds {path.name}, which cannot be read: {reason}") from None
