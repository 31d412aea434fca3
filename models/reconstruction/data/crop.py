"""Resizing and cropping as one map of pixels, which pictures, intrinsics and keypoints all follow."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from ds_train.data.framing import Side, Sides
from ds_train.data.media.recording import Size

Sizes = Sides | list[tuple[Side, Side]]
"""In a config: a side, a height and a width, or several such pairs."""


def listed(size: Sizes) -> list[Size]:
    return size if isinstance(size, list) else [(size, size) if isinstance(size, int) else size]


@dataclass(frozen=True)
class Crop:
    size: Size
    zoom: float
    corner: np.ndarray
    """Left and top of what is kept, in the source's pixels from its edge. They need not be whole."""

    @classmethod
    def covering(cls, image: Image.Image, size: Size, margin: int = 0) -> Self:
        """The centre of the picture, after it is scaled to cover `size` and `margin` more pixels."""
        source, target = np.array(image.size), np.array(size[::-1])
        zoom = float(((target + margin) / source).max())
        return cls(size, zoom, np.maximum(0, (source - target / zoom) / 2))

    def picture(self, image: Image.Image) -> Image.Image:
        end = np.minimum(image.size, self.corner + np.array(self.size[::-1]) / self.zoom)
        kernel = Image.Resampling.LANCZOS if self.zoom < 1 else Image.Resampling.BICUBIC
        return image.resize(self.size[::-1], kernel, box=(*self.corner, *end))

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """For depth and masks, whose values must not be mixed across an edge."""
        rows, columns = (
            (start + (np.arange(side) + 0.5) / self.zoom).astype(int)
            for start, side in zip(self.corner[::-1], self.size, strict=True)
        )
        return values[np.ix_(rows, columns)]

    def pixels(self, source: np.ndarray) -> np.ndarray:
        """Columns and rows (..., 2), with the centres of pixels at whole numbers."""
        return (source + 0.5 - self.corner) * self.zoom - 0.5

    def intrinsics(self, source: np.ndarray) -> np.ndarray:
        """fx, fy, cx and cy."""
        return np.concatenate([source[:2] * self.zoom, self.pixels(source[2:])])

    def undone(self) -> "Crop":
        """Its `pixels` and `intrinsics` lead back to the source."""
        return Crop(self.size, 1 / self.zoom, -self.corner * self.zoom)
