"""Makes synthetic batches for each model family. Their contents do not affect the timings."""

import tempfile
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from ds_train.models.reconstruction import RobotScenes, write_scenes
from ds_train.registry import DATASETS

Batch = dict[str, Tensor]


def clips(samples: int, frames: int, side: int) -> Batch:
    """Return a batch of random uint8 clips, (B, T, H, W, 3)."""
    return {"video": torch.randint(256, (samples, frames, side, side, 3), dtype=torch.uint8)}


def features(samples: int, channels: int, steps: int) -> Batch:
    """Return a batch of random feature sequences for action detection, with eight actions each."""
    starts = torch.arange(8) * steps / 8
    return {
        "inputs": torch.randn(samples, steps, channels).mT,
        "mask": torch.ones(samples, steps, dtype=torch.bool),
        "segments": torch.stack([starts, starts + steps / 20], dim=1).repeat(samples, 1, 1),
        "labels": torch.arange(8).repeat(samples, 1) % 2,
    }


def scenes(samples: int, views: int, height: int, width: int) -> Batch:
    """Return a batch of copies of one generated robot scene."""
    with tempfile.TemporaryDirectory() as folder:
        write_scenes(folder, 1, frames=1, cameras=views)
        sample = RobotScenes([Path(folder)], views=views, size=(height, width))[0]
    return torch.utils.data.default_collate([sample] * samples)


class Repeated:
    """A data set that repeats one sample, which is given as a batch."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return 10_000

    def __getitem__(self, index: int) -> Batch:
        return self.batch

    def collate(self, samples: list[Batch]) -> Batch:
        """Repeat the sample, and keep the order of each tensor's axes in memory."""
        return {
            key: tensor.expand(len(samples), *tensor.shape[1:]).clone() for key, tensor in self.batch.items()
        }


@DATASETS.register_module()
class MadeUp(Repeated):
    """Repeats the sample that the function named `maker` makes with the sizes `sides`."""

    def __init__(self, maker: Literal["clips", "features", "scenes"], sides: list[int]) -> None:
        super().__init__({make.__name__: make for make in (clips, features, scenes)}[maker](1, *sides))
