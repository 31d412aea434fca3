"""Defines the feature pyramid that ActionFormer and TriDet both build, and the neck that follows it.

A pyramid holds a video's features at several time resolutions. Level 0 has all time steps, and each further
level has half as many. OpenTAD calls the encoder that builds it the projection.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from ds_train.errors import UserError
from ds_train.models.detection.networks.layers import (
    LAYER_NORM,
    ChannelNorm,
    ConvUnit,
    NormConfig,
    resize_linear,
    sinusoid,
)
from ds_train.registry import MODELS

Levels = tuple[list[Tensor], list[Tensor]]
"""Each level's features (B, C, T) and mask (B, T), the finest first. A mask is false on padding."""


class Pyramid(nn.Module):
    """The base of the projections. It embeds the input with convolutions, and optionally adds positions.

    A subclass adds the blocks. Those in `stem` give level 0, and each in `branch` gives the next level.
    """

    stem: nn.ModuleList
    branch: nn.ModuleList
    positions: Tensor | None

    def __init__(
        self, widths: Sequence[int], kernel: int, norm: NormConfig | None, use_abs_pe: bool, max_seq_len: int
    ) -> None:
        super().__init__()
        self.out_channels, self.max_seq_len = widths[-1], max_seq_len
        self.embed = nn.ModuleList(ConvUnit(a, b, kernel, norm) for a, b in itertools.pairwise(widths))
        table = sinusoid(max_seq_len, widths[-1]).T / math.sqrt(widths[-1]) if use_abs_pe else None
        self.register_buffer("positions", table, persistent=False)

    def padded(self, x: Tensor, mask: Tensor, units: Iterable[int]) -> tuple[Tensor, Tensor]:
        """Pad to `max_seq_len` or, if the input is longer, to a multiple of the longest of the `units`.

        `units` has a window size for each level, in that level's own steps. Outputs depend on the padding, so
        released weights need exactly this much.
        """
        steps = x.shape[-1]
        unit = max(max(1, size) << level for level, size in enumerate(units))
        extra = self.max_seq_len - steps if steps <= self.max_seq_len else -steps % unit
        return F.pad(x.mT, (0, 0, 0, extra)).mT, F.pad(mask, (0, extra))

    def levels(self, x: Tensor, mask: Tensor) -> Levels:
        """Build the pyramid from features (B, C, T) and their mask."""
        for unit in self.embed:
            x = unit(x, mask)
        if self.positions is not None:
            table = resize_linear(self.positions, max(x.shape[-1], self.max_seq_len))
            x = x + table[:, : x.shape[-1]] * mask[:, None]
        for block in self.stem:
            x = block(x, mask)
        levels, masks = [x], [mask]
        for block in self.branch:
            masks.append(masks[-1][:, ::2])
            levels.append(block(levels[-1], masks[-1]))
        return levels, masks


def per_level(name: str, sizes: int | Sequence[int], levels: int) -> list[int]:
    """Return one size for each level, from the config key `name`, which gives one for all or a list."""
    if isinstance(sizes, int):
        return [sizes] * levels
    if len(sizes) != levels:
        advice = "Give one for each level."
        raise UserError(f"{name} has {len(sizes)} entries, and arch gives {levels} levels. {advice}")
    return list(sizes)


@MODELS.register_module()
class FPNIdentity(nn.Module):
    """A neck that only applies a layer norm to each level."""

    def __init__(
        self,
        in_channels: PositiveInt,
        out_channels: PositiveInt,
        num_levels: PositiveInt,
        norm_cfg: NormConfig | None = LAYER_NORM,
    ) -> None:
        super().__init__()
        if in_channels != out_channels:
            raise UserError(f"FPNIdentity keeps the width. Set out_channels={in_channels}, like in_channels.")
        self.in_channels, self.out_channels, self.num_levels = in_channels, out_channels, num_levels
        self.fpn_norms = nn.ModuleList(
            ChannelNorm(in_channels, norm_cfg.eps) if norm_cfg else nn.Identity() for _ in range(num_levels)
        )

    def forward(self, levels: list[Tensor], masks: list[Tensor]) -> Levels:
        return [norm(level) for norm, level in zip(self.fpn_norms, levels, strict=True)], masks
