"""Reads clips as is usually done, as a baseline: decord at native size, then a float resize."""

import random
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_train.registry import DATASETS


def read_usually(path: Path, position: float, frames: int, stride: int, size: int) -> Tensor:
    """Return a clip (T, 3, size, size) in 0..1, starting the fraction `position` into a landscape video."""
    import decord

    reader = decord.VideoReader(str(path), num_threads=1)
    start = int(position * (len(reader) - (frames - 1) * stride))
    video = torch.from_numpy(reader.get_batch(range(start, start + frames * stride, stride)).asnumpy())
    video = video.permute(0, 3, 1, 2).float() / 255
    width = size * video.shape[3] // video.shape[2]
    video = F.interpolate(video, (size, width), mode="bilinear", antialias=True)
    return video.narrow(3, (width - size) // 2, size)


@DATASETS.register_module()
class UsualClips:
    """A data set with one clip from a random position of each video in `root`."""

    def __init__(self, root: Path, num_frames: int, stride: int, size: int) -> None:
        self.paths, self.settings = sorted(root.iterdir()), (num_frames, stride, size)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {
            "signal": 2 * read_usually(self.paths[index], random.random(), *self.settings).transpose(0, 1) - 1
        }
