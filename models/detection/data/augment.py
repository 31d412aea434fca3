"""Random changes to the pictures of a training sample. All its frames get the same."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from ds_train.data.framing import Framing


@dataclass(frozen=True)
class Augmentation:
    framing: Framing
    crop_area: tuple[float, float] | None
    flip: bool
    rand_augment: bool
    color_jitter: float

    def reading(self) -> Framing:
        """A crop is taken from a somewhat larger picture: 182 pixels for 160."""
        if self.crop_area and self.framing.resize == "cover":
            return dataclasses.replace(self.framing, resize=min(self.framing.size) * 8 // 7)
        return self.framing

    def __call__(self, frames: Tensor) -> Tensor:
        """uint8 (T, H, W, 3)."""
        frames = frames if self.crop_area else self.framing.cut(frames)
        frames = frames.flip(2) if self.flip and torch.rand(()) < 0.5 else frames
        if not (self.crop_area or self.rand_augment or self.color_jitter):
            return frames
        from torchvision.transforms import v2  # It takes seconds.

        x, jitter = frames.permute(0, 3, 1, 2), self.color_jitter
        x = v2.RandomResizedCrop(self.framing.size, self.crop_area)(x) if self.crop_area else x
        x = v2.RandAugment()(x) if self.rand_augment else x
        x = v2.ColorJitter(jitter, jitter, jitter, jitter / 5)(x) if jitter else x
        return x.permute(0, 2, 3, 1).contiguous()
