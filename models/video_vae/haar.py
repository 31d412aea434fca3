"""Computes Haar wavelet transforms of videos (B, T, H, W, C), and their inverses.

A transform halves each axis that it covers, and stacks the sums and differences of neighbours as bands along
the channels: 8 bands in 3D and 4 in 2D. The first C channels are the low band, a smaller copy of the video.
The 2D functions ignore `stream`, and take it only to share a signature with the 3D ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from ds_train.models.video_vae.stream import WHOLE_VIDEO, Stream

HAAR_3D_TAP = 0.3536  # Released weights were trained with this rounding of 1/sqrt(8).
HAAR_2D_TAP = 0.5


def _sums_and_differences(cells: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Replace the two values along each of these axes with their sum and their difference.

    It is not written as a matrix product, because a GPU would round that to TF32.
    """
    for axis in axes:
        even, odd = cells.unbind(axis)
        cells = torch.stack([even + odd, even - odd], dim=axis)
    return cells


def haar_3d(video: Tensor, stream: Stream = WHOLE_VIDEO) -> Tensor:
    """Transform time, height and width. A video's first frame is paired with a copy of itself."""
    if stream.first:
        video = torch.cat([video[:, :1], video], dim=1)
    cells = rearrange(video, "b (t dt) (h dy) (w dx) c -> b t h w dt dy dx c", dt=2, dy=2, dx=2)
    return _sums_and_differences(cells.float() * HAAR_3D_TAP, (4, 5, 6)).flatten(4)


def inverse_haar_3d(bands: Tensor, stream: Stream) -> Tensor:
    """Undo `haar_3d`, and drop the copy of the first frame."""
    cells = _sums_and_differences(bands.float().unflatten(4, (2, 2, 2, -1)) * HAAR_3D_TAP, (4, 5, 6))
    video = rearrange(cells, "b t h w dt dy dx c -> b (t dt) (h dy) (w dx) c")
    return video[:, 1:] if stream.first else video


def haar_2d(video: Tensor, stream: Stream) -> Tensor:
    """Transform each frame alone. Band 1 is the difference between rows here, and between columns in 3D."""
    cells = rearrange(video, "b t (h dy) (w dx) c -> b t h w dx dy c", dy=2, dx=2)
    return _sums_and_differences(cells.float() * HAAR_2D_TAP, (4, 5)).flatten(4)


def inverse_haar_2d(bands: Tensor, stream: Stream) -> Tensor:
    cells = _sums_and_differences(bands.float().unflatten(4, (2, 2, -1)) * HAAR_2D_TAP, (4, 5))
    return rearrange(cells, "b t h w dx dy c -> b t (h dy) (w dx) c")


class Wavelet(NamedTuple):
    """A transform together with its inverse."""

    transform: Callable[[Tensor, Stream], Tensor]
    inverse: Callable[[Tensor, Stream], Tensor]
    channels: int
    """The number of channels that the transform makes of an RGB video."""


HAAR_2D = Wavelet(haar_2d, inverse_haar_2d, 12)
HAAR_3D = Wavelet(haar_3d, inverse_haar_3d, 24)
