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
    found: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in filter(is_picture, names):
        found[_split(name)[0]].append(name)
    numbered = [found[words] for words in sorted(found) if len(words) > 1 and len(found[words]) > 1]
    return [[name for _, name in sorted(zip(_numbers(each), each, strict=True))] for each in numbered]


def is_picture(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not name.startswith(".")


def _split(name: str) -> tuple[tuple[str, ...], list[str]]:
    parts = re.split(r"([0-9]+)", name.rpartition(".")[0].lower())
    return tuple(parts[::2]), parts[1::2]


def _numbers(names: list[str]) -> list[tuple[int, ...]]:
    """Digits after a point are a fraction, as in 1.25 before 1.5, unless they count through 1.9 and 1.10."""
    words, rows = _split(names[0])[0], [_split(name)[1] for name in names]
    columns = []
    for word, digits in zip(words[:-1], zip(*rows, strict=True), strict=True):
        is_fraction = word == "." and not any(len(each) > 1 and each.endswith("0") for each in digits)
        width = max(map(len, digits)) if is_fraction else 0
        columns.append([int(each.ljust(width, "0")) for each in digits])
    return list(zip(*columns, strict=True))


def _counts_twice(words: tuple[str, ...], numbers: list[tuple[int, ...]]) -> bool:
    """Whether one number counts videos or cameras, and another frames. The parts of a time are one count."""
    for cut, word in enumerate(words[1:-1], 1):
        if re.search("[a-z]{2}", word) or (len(words) == 3 and word != "."):
            before, after = {each[:cut] for each in numbers}, {each[cut:] for each in numbers}
            if max(len(before), len(after)) < len(numbers) and len(after) <= 0.75 * len(numbers):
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
        numbers = _numbers(names)
        for (earlier, number), (later, following) in itertools.pairwise(zip(names, numbers, strict=True)):
            if number == following:
                raise Unreadable(path, f"holds one frame twice, as {earlier} and {later}. Remove one")
        if _counts_twice(_split(names[0])[0], numbers):
            raise Unreadable(
                path, f"holds more than one sequence ({names[0]} to {names[-1]}). Give each its own folder"
            )
        with opened_picture(path / names[0]) as image:
            width, height = image.size
            if image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS:
                width, height = height, width
        check_limits(path, len(names), width, height)
        return cls(path, VideoInfo(len(names), width, height, fps=0), "/".join(names))

    def pictures(self, wanted: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        names = self.names.split("/")
        for number in wanted:
            yield resized(read_picture(self.path / names[number]), size)


def read_picture(path: Path) -> Image.Image:
    """RGB and upright."""
    with opened_picture(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGB")


@contextmanager
def opened_picture(path: Path) -> Iterator[Image.Image]:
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
