"""Haar transforms of (B, T, H, W, C) videos. Coefficients are band-major: the low band comes first."""

from typing import NamedTuple, Protocol

import torch
from einops import rearrange
from torch import Tensor

from ds_train.models.video_vae.stream import WHOLE, Stream

HAAR_3D_TAP = 0.3536  # Released weights were trained with this rounding of 1/sqrt(8).
HAAR_2D_TAP = 0.5


def _butterflies(cells: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Sum and difference along each of these axes of length 2. A matrix product would round to TF32."""
    for axis in axes:
        even, odd = cells.unbind(axis)
        cells = torch.stack([even + odd, even - odd], dim=axis)
    return cells


def haar_3d(video: Tensor, stream: Stream = WHOLE) -> Tensor:
    if stream.first:
        video = torch.cat([video[:, :1], video], dim=1)
    cells = rearrange(video, "b (t dt) (h dy) (w dx) c -> b t h w dt dy dx c", dt=2, dy=2, dx=2)
    return _butterflies(cells.float() * HAAR_3D_TAP, (4, 5, 6)).flatten(4)


def inverse_haar_3d(bands: Tensor, stream: Stream = WHOLE) -> Tensor:
    cells = _butterflies(bands.float().unflatten(4, (2, 2, 2, -1)) * HAAR_3D_TAP, (4, 5, 6))
    video = rearrange(cells, "b t h w dt dy dx c -> b (t dt) (h dy) (w dx) c")
    return video[:, 1:] if stream.first else video


def haar_2d(video: Tensor, stream: Stream = WHOLE) -> Tensor:
    """Band 1 is the difference between rows here, and between columns in 3D."""
    cells = rearrange(video, "b t (h dy) (w dx) c -> b t h w dx dy c", dy=2, dx=2)
    return _butterflies(cells.float() * HAAR_2D_TAP, (4, 5)).flatten(4)


def inverse_haar_2d(bands: Tensor, stream: Stream = WHOLE) -> Tensor:
    cells = _butterflies(bands.float().unflatten(4, (2, 2, -1)) * HAAR_2D_TAP, (4, 5))
    return rearrange(cells, "b t h w dx dy c -> b t (h dy) (w dx) c")


class Transform(Protocol):
    def __call__(self, x: Tensor, stream: Stream = ..., /) -> Tensor: ...


class Wavelet(NamedTuple):
    transform: Transform
    inverse: Transform
    channels: int
    """Of the coefficients of an RGB video."""


HAAR_2D = Wavelet(haar_2d, inverse_haar_2d, 12)
HAAR_3D = Wavelet(haar_3d, inverse_haar_3d, 24)
