"""Augments the frames of a training sample. All frames of one sample get the same random changes."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from ds_train.data.framing import Framing


@dataclass(frozen=True)
class Augmentation:
    """A crop, then an optional flip, RandAugment and colour jitter.

    `framing` gives the final frame size. `crop_area` is the least and the greatest share of the picture that
    a random resized crop keeps. Without it, the centre is cropped.
    """

    framing: Framing
    crop_area: tuple[float, float] | None
    flip: bool
    rand_augment: bool
    color_jitter: float

    def decode_framing(self) -> Framing:
        """Return the framing at which to decode. A random crop starts from a larger frame: 182 for 160."""
        if self.crop_area and self.framing.resize == "cover":
            return dataclasses.replace(self.framing, resize=min(self.framing.size) * 8 // 7)
        return self.framing

    def __call__(self, frames: Tensor) -> Tensor:
        """Augment uint8 frames (T, H, W, 3), and return them at the final size."""
        frames = frames if self.crop_area else self.framing.crop(frames)
        frames = frames.flip(2) if self.flip and torch.rand(()) < 0.5 else frames
        if not (self.crop_area or self.rand_augment or self.color_jitter):
            return frames
        from torchvision.transforms import v2  # The import takes seconds.

        x, jitter = frames.permute(0, 3, 1, 2), self.color_jitter
        x = v2.RandomResizedCrop(self.framing.size, self.crop_area)(x) if self.crop_area else x
        x = v2.RandAugment()(x) if self.rand_augment else x
        x = v2.ColorJitter(jitter, jitter, jitter, jitter / 5)(x) if jitter else x
        return x.permute(0, 2, 3, 1).contiguous()
