"""Resizes and crops a recording's frames to the size that a model takes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from ds_train.data.media.recording import MAX_SIDE, Recording, Size, VideoInfo

LUMA = torch.tensor([0.299, 0.587, 0.114])
"""The weights of red, green and blue in a grey pixel, from the video standard BT.601."""

Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]
Sides = Side | tuple[Side, Side]
Resize = Literal["cover", "stretch"] | Side | None


@dataclass(frozen=True)
class Framing:
    """The settings that resize a frame, crop it to `size`, and optionally turn it grey."""

    size: Size
    resize: Resize
    """How to resize a frame before the crop.

    "cover" scales it until it just covers `size`, and "stretch" distorts it to `size`. A number sets its
    short side, and None keeps its scale. A frame is always enlarged enough to cover `size`.
    """
    grey: bool
    """Whether frames get one grey channel instead of RGB."""

    @classmethod
    def of(cls, size: Sides, resize: Resize, *, grey: bool = False) -> Self:
        """Build the settings from a config's values, where one number for `size` means a square."""
        return cls((size, size) if isinstance(size, int) else (size[0], size[1]), resize, grey)

    def resized(self, info: VideoInfo) -> Size:
        """Return the size (H, W) at which to read a recording's frames, before the crop."""
        if self.resize == "stretch":
            return self.size
        # The frame must fill the crop, so this is the smallest possible scale.
        scale = max(self.size[0] / info.height, self.size[1] / info.width)
        if self.resize != "cover":
            scale = max(scale, self.resize / min(info.height, info.width) if self.resize else 1)
        return round(info.height * scale), round(info.width * scale)

    def crop(self, frames: Tensor, *, at_random: bool = False) -> Tensor:
        """Crop uint8 frames (..., H, W, 3) from the `resized` size to `size`, in grey if `grey` is set."""
        top, left = (
            int(torch.randint(side - crop_side + 1, ())) if at_random else (side - crop_side) // 2
            for side, crop_side in zip(frames.shape[-3:-1], self.size, strict=True)
        )
        frames = frames[..., top : top + self.size[0], left : left + self.size[1], :]
        return (frames * LUMA).sum(dim=-1, keepdim=True).round().byte() if self.grey else frames

    def stream(self, recording: Recording, numbers: Sequence[int]) -> Iterator[Tensor]:
        """Yield these frames one at a time, resized and centre-cropped. `numbers` must be sorted.

        A number may repeat, and its frame is then decoded only once.
        """
        pictures = recording.stream(self.resized(recording.info), sorted(set(numbers)))
        for _, repeats in itertools.groupby(numbers):
            frame = self.crop(torch.from_numpy(next(pictures).copy()))
            for _ in repeats:
                yield frame
