"""Layers over sequences (B, C, T).

They keep the channels of a step together in memory, so the transposes here copy nothing.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ds_train.models.common.norm import LayerNorm
from ds_train.models.common.recompute import recomputed


def _odd(size: int) -> int:
    if size % 2 == 0:
        raise ValueError("expected an odd number")
    return size


Kernel = Annotated[PositiveInt, AfterValidator(_odd)]
Probability = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class NormConfig:
    type: Literal["LN"] = "LN"
    eps: PositiveFloat = 1e-6


LAYER_NORM = NormConfig()


class Conv(nn.Conv1d):
    """Padded to keep the length."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1, bias: bool = True
    ) -> None:
        super().__init__(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=bias)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        dense = self.groups == self.stride[0] == 1
        if dense and self.kernel_size == (1,):
            return F.linear(x.mT, self.weight.flatten(1), self.bias).mT
        if dense and x.is_cpu:  # There, wide channels-last convolutions take twice as long.
            return self._as_product(x)
        # Only 2D convolutions have channels-last kernels.
        stride, padding = (1, self.stride[0]), (0, self.kernel_size[0] // 2)
        rows = F.conv2d(_as_row(x), self.weight[:, :, None], self.bias, stride, padding, 1, self.groups)
        return rows.squeeze(2)

    @recomputed
    def _as_product(self, x: Tensor) -> Tensor:
        kernel, steps = self.kernel_size[0], x.shape[2]
        padded = F.pad(x.mT, (0, 0, kernel // 2, kernel // 2))
        windows = torch.cat([padded[:, lag : lag + steps] for lag in range(kernel)], dim=2)
        return F.linear(windows, self.weight.mT.flatten(1), self.bias).mT


def _as_row(x: Tensor) -> Tensor:
    return x.mT[:, None].permute(0, 3, 1, 2)


class ChannelNorm(LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mT).mT


class MaskedConv(nn.Module):
    """`mask` is that of the output."""

    def __init__(self, conv: Conv) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.conv(x) * mask[:, None]


class ConvUnit(MaskedConv):
    def __init__(self, inputs: int, outputs: int, kernel: int, norm: NormConfig | None = LAYER_NORM) -> None:
        super().__init__(Conv(inputs, outputs, kernel, bias=norm is None))
        self.norm = ChannelNorm(outputs, norm.eps) if norm else nn.Identity()

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return (self.norm(super().forward(x, mask)) * mask[:, None]).relu()


class BranchScale(nn.Module):
    """Weighs a residual branch by channel, and in training drops it for whole samples."""

    def __init__(self, channels: int, drop: float) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((1, channels, 1), 1e-4))
        self.drop = drop

    def forward(self, x: Tensor) -> Tensor:
        return dropped_paths(x * self.scale, self.drop * self.training)


def branch_scale(channels: int, drop: float) -> nn.Module:
    return BranchScale(channels, drop) if drop else nn.Identity()


def dropped_paths(x: Tensor, drop: float) -> Tensor:
    if not drop:
        return x
    kept = torch.rand(len(x), 1, 1, device=x.device) >= drop
    return x * (kept / (1 - drop)).to(x.dtype)


def pooled(x: Tensor) -> Tensor:
    return F.max_pool2d(_as_row(x), (1, 3), (1, 2), (0, 1)).squeeze(2)


def sinusoid(steps: int, channels: int) -> Tensor:
    """(steps, channels), with sines in the even channels."""
    numbers = torch.arange(channels, dtype=torch.float64)
    angles = torch.arange(steps)[:, None] / 10000 ** (numbers // 2 * 2 / channels)
    return torch.where(numbers % 2 == 0, angles.sin(), angles.cos()).float()


def sampled(x: Tensor, places: Tensor) -> Tensor:
    """The last axis, read between its steps."""
    places = places.clamp(0, x.shape[-1] - 1)
    before, after = (x.index_select(-1, each.long()) for each in (places.floor(), places.ceil()))
    return before.lerp(after, places.frac().to(x.dtype))


def stretched(x: Tensor, length: int) -> Tensor:
    """Linear resizing of the last axis. Unlike `F.interpolate`, it has a deterministic gradient on CUDA."""
    centres = torch.arange(length, device=x.device, dtype=torch.float64) + 0.5
    return x if length == x.shape[-1] else sampled(x, centres * x.shape[-1] / length - 0.5)
