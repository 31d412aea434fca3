"""Folders of numbered pictures."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ds_train.data.media import numbering, photos
from ds_train.data.media.recording import (
    NEARLY_BLACK,
    Recording,
    Size,
    VideoInfo,
    check_limits,
    is_nearly_black,
    landmarks,
    letterboxed,
    over_black,
    resized,
)
from ds_train.errors import Unreadable, first_few
from ds_train.storage.workers import report_alive

SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
FORMATS = ("BMP", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
SIDEWAYS = (5, 6, 7, 8)  # Exif orientations.


def sequences(names: Iterable[str]) -> list[list[str]]:
    """Group the pictures among these names that differ only in their numbers. One alone is no group."""
    return numbering.sequences(filter(is_picture, names))


def is_picture(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not name.startswith(".")


@dataclass(frozen=True)
class FrameFolder(Recording):
    names: str
    """Joined by slashes, which no name has."""
    first_written: int = 0
    """When the first picture, which gives the size, was last changed."""

    @classmethod
    def examine(cls, path: Path) -> Self:
        pictures = [entry.name for entry in os.scandir(path) if is_picture(entry.name)]
        if not (found := sequences(pictures)):
            raise Unreadable(path, "holds no numbered pictures")
        if len(found) > 1:
            raise Unreadable(
                path, f"holds more than one sequence ({found[0][0]}, {found[1][0]}). Give each its own folder"
            )
        check_limits(path, len(found[0]), 0, 0)
        names, warnings = numbering.in_order(path, found[0])
        if ignored := sorted(set(pictures) - set(names)):
            warnings.append(
                f"holds pictures that are not of its sequence, and are ignored: {first_few(ignored, 20)}"
            )
        with opened_picture(first := path / names[0]) as image:
            height, width = _upright_size(image, image.getexif())
        warnings += _check_headers(path, names)
        with suppress(Unreadable):  # Damage is reported by the read that meets it.
            warnings += [NEARLY_BLACK] * _is_dark_16_bit(path, names)
        warnings += photos.check_continuity(path, names, read_picture)
        info = VideoInfo(len(names), width, height, fps=0)
        return cls(path, info, "/".join(names), first.stat().st_mtime_ns, warnings=warnings)

    def is_outdated(self) -> bool:
        return (self.path / self.names.partition("/")[0]).stat().st_mtime_ns != self.first_written

    def pictures(self, wanted: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        names = self.names.split("/")
        for number in wanted:
            image = read_picture(self.path / names[number])
            # It may have been overwritten with one of another shape while the job runs.
            yield letterboxed(resized(image, self.info.fitted((image.height, image.width), size)), size)


def _check_headers(folder: Path, names: list[str]) -> list[str]:
    """Refuse pictures of several sizes, and return warnings of what else their headers show."""
    examples: dict[Size, str] = {}
    counts: Counter[Size] = Counter()
    unreadable, paged = [], []
    for name in names:
        report_alive()
        try:
            with opened_picture(folder / name) as image:
                size = _upright_size(image, Image.Image.getexif(image))  # PNG's own method decodes it.
                examples.setdefault(size, name)
                counts[size] += 1
                paged += [name] * (image.format != "MPO" and getattr(image, "is_animated", False))
        except Unreadable:
            unreadable.append(name)
    if len(examples) > 1:
        sizes = [f"{counts[size]} of {size[1]}x{size[0]} such as {name}" for size, name in examples.items()]
        raise Unreadable(
            folder,
            f"holds pictures of {len(sizes)} sizes ({first_few(sizes)}), which are not the frames of one video. "
            "If they are, bring them to one size",
        )
    faults = {
        "holds pictures that cannot be read": unreadable,
        "holds files of several pictures, of which only the first is used": paged,
    }
    return [f"{fault}: {first_few(found)}" for fault, found in faults.items() if found]


def _upright_size(image: Image.Image, exif: Image.Exif) -> Size:
    """Return the size that `read_picture` gives, from the header alone."""
    width, height = image.size
    if image.format == "TIFF":  # Whether its `size` is turned already depends on Pillow's version.
        width, height = exif[ExifTags.Base.ImageWidth], exif[ExifTags.Base.ImageLength]
    return (width, height) if exif.get(ExifTags.Base.Orientation) in SIDEWAYS else (height, width)


def _is_dark_16_bit(folder: Path, names: list[str]) -> bool:
    with opened_picture(folder / names[0]) as image:
        # Pillow opens 16-bit colour as 8-bit. Only the arguments for its decoder tell.
        stored = str([tile[3] for tile in getattr(image, "tile", [])])
        is_deep = image.mode.startswith("I") or bool(re.search(r";16[BLN]|65535", stored))
    return is_deep and is_nearly_black(
        np.asarray(read_picture(folder / names[number])) for number in landmarks(len(names))
    )


def read_picture(path: Path) -> Image.Image:
    """Return a picture as RGB, upright, and with black behind what is transparent."""
    with opened_picture(path) as stored:
        stored.load()  # This turns a TIFF, and removes the tag that would turn it again.
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255.
            levels = np.asarray(image)
            visible = levels != image.info.get("transparency", -1)
            image = Image.fromarray(((levels >> 8) * visible).astype(np.uint8))
        return over_black(image)


@contextmanager
def opened_picture(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and garbles one that lies on its side.
        with path.open("rb") as file, Image.open(file, formats=FORMATS) as image:
            check_limits(path, 1, *image.size)
            if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
                raise ValueError("the range of its 32-bit pixels is unknown. Store 8 or 16 bits")
            yield image
    except UnidentifiedImageError:
        raise Unreadable(path.parent, f"holds {path.name}, which is not a picture") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise Unreadable(path.parent, f"holds {path.name}, which cannot be read: {reason}") from None
