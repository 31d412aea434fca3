"""Clips from a folder of videos."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from ds_train.data.video import probe, read_frames
from ds_train.errors import UserError
from ds_train.registry import DATASETS

VIDEO_SUFFIXES = (".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm")

Share = Annotated[float, Field(ge=0, le=1)]


@DATASETS.register_module()
class VideoFolder:
    """Samples are `{"video": uint8 (T, H, W, 3)}`, resized to cover `size` and cropped at the centre.

    Training clips start anywhere. Held-out clips start at the first frame, further ones evenly after it.
    """

    def __init__(
        self,
        root: Path,
        num_frames: PositiveInt = 25,
        size: PositiveInt | tuple[PositiveInt, PositiveInt] = 256,
        stride: PositiveInt = 1,
        random_stride: bool = False,
        clips_per_video: PositiveInt = 1,
        span: tuple[Share, Share] = (0.0, 1.0),
        training: bool = True,
    ) -> None:
        if span[0] >= span[1]:
            raise UserError(f"span={span} is empty. Give the start and the end as shares, such as (0, 0.8).")
        self.root = Path(root)
        self.paths = find_videos(self.root)
        self.num_frames = num_frames
        self.size = (size, size) if isinstance(size, int) else size
        self.stride = stride
        self.random_stride = random_stride
        self.clips_per_video = clips_per_video
        self.span = span
        self.training = training

    def __len__(self) -> int:
        return len(self.paths) * self.clips_per_video

    def describe(self, index: int) -> str:
        return self.paths[index // self.clips_per_video]

    def names(self) -> list[str]:
        """Below the root, so that the folder may move between two jobs of a run."""
        folder = self.root.parent if self.root.is_file() else self.root
        return [path.removeprefix(f"{folder}{os.sep}") for path in self.paths]

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        video, clip = divmod(index, self.clips_per_video)
        info = probe(path := self.paths[video])
        height, width = self.size
        zoom = max(height / info.height, width / info.width)
        resized = round(info.height * zoom), round(info.width * zoom)
        frames = read_frames(path, self._frame_indices(path, info.frames, clip), size=resized)
        top, left = (resized[0] - height) // 2, (resized[1] - width) // 2
        return {"video": frames[:, top : top + height, left : left + width]}

    def _frame_indices(self, path: str, frames: int, clip: int) -> list[int]:
        first, end = (math.floor(share * frames) for share in self.span)
        if first == end:
            raise UserError(f"{path} has {frames} frames, and span={self.span} holds none of them.")
        stride = self.stride
        if self.random_stride and self.training:
            stride = int(torch.randint(1, stride + 1, ()))
        slack = end - first - ((self.num_frames - 1) * stride + 1)
        if slack < 0:  # Too short: spread the clip over what there is, repeating frames if need be.
            return [first + frame * (end - first) // self.num_frames for frame in range(self.num_frames)]
        if self.training:
            first += int(torch.randint(slack + 1, ()))
        else:
            first += slack * clip // max(1, self.clips_per_video - 1)
        return [first + frame * stride for frame in range(self.num_frames)]


def find_videos(root: Path) -> list[str]:
    """One video, or all below a folder, in an order that no file system changes."""
    if not root.exists():
        raise UserError(f"{root} does not exist. Set root to a folder of videos.")
    paths = [str(root)] if root.is_file() else sorted(_walk(root))
    if not paths:
        raise UserError(f"{root} holds no videos. They are known by ending: {' '.join(VIDEO_SUFFIXES)}.")
    return paths


def _walk(root: Path) -> Iterator[str]:
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # A link back into the tree.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in names:
            if name.lower().endswith(VIDEO_SUFFIXES) and not name.startswith("."):
                yield str(Path(folder, name))
