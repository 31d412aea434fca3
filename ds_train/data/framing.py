"""How a recording's frames get the size that a model takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from ds_train.data.media.recording import MAX_SIDE, Recording, Size, VideoInfo

LUMA = torch.tensor([0.299, 0.587, 0.114])

Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]
Sides = Side | tuple[Side, Side]
Resize = Literal["cover", "stretch"] | Side | None


@dataclass(frozen=True)
class Framing:
    size: Size
    resize: Resize
    grey: bool

    @classmethod
    def of(cls, size: Sides, resize: Resize, *, grey: bool = False) -> Self:
        return cls((size, size) if isinstance(size, int) else (size[0], size[1]), resize, grey)

    def resized(self, info: VideoInfo) -> Size:
        """The size to read at, before the crop."""
        if self.resize == "stretch":
            return self.size
        cover = max(self.size[0] / info.height, self.size[1] / info.width)
        asked = (
            0 if self.resize == "cover" else self.resize / min(info.height, info.width) if self.resize else 1
        )
        return round(info.height * max(cover, asked)), round(info.width * max(cover, asked))

    def cut(self, frames: Tensor, *, at_random: bool = False) -> Tensor:
        """uint8 (..., H, W, C) of the final size, from frames of the `resized` one."""
        top, left = (
            int(torch.randint(have - want + 1, ())) if at_random else (have - want) // 2
            for have, want in zip(frames.shape[-3:-1], self.size, strict=True)
        )
        frames = frames[..., top : top + self.size[0], left : left + self.size[1], :]
        return (frames * LUMA).sum(dim=-1, keepdim=True).round().byte() if self.grey else frames

    def stream(self, recording: Recording, numbers: Sequence[int]) -> Iterator[Tensor]:
        """The centres of these frames, whose numbers never fall, one at a time."""
        pictures = recording.stream(self.resized(recording.info), sorted(set(numbers)))
        for place, number in enumerate(numbers):
            if place == 0 or number != numbers[place - 1]:
                frame = self.cut(torch.from_numpy(next(pictures).copy()))
            yield frame
