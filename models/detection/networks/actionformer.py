"""ActionFormer's projection: a transformer with local attention."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from ds_train.errors import UserError
from ds_train.models.common.recompute import recomputed
from ds_train.models.detection.networks.layers import (
    LAYER_NORM,
    ChannelNorm,
    Conv,
    Kernel,
    MaskedConv,
    NormConfig,
    Probability,
    branch_scale,
    pooled,
)
from ds_train.models.detection.networks.pyramid import Levels, Pyramid, per_level
from ds_train.registry import MODELS

QUERIES_PER_BLOCK = 32


@dataclass(frozen=True)
class ConvConfig:
    kernel_size: Kernel = 3
    proj_pdrop: Probability = 0.0


@dataclass(frozen=True)
class AttentionConfig:
    n_head: PositiveInt = 4
    n_mha_win_size: int | list[int] = 19


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """All are (B, T, heads, size). The first step is always seen, so that no row is empty."""
    seen = F.pad(mask[:, 1:], (1, 0), value=True)[:, None, None]
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, seen).transpose(1, 2)


def attend_nearby(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, reach: int) -> Tensor:
    """Each block of queries meets only the keys within `reach` of it, so the cost is linear in the length."""
    steps, size = query.shape[1], QUERIES_PER_BLOCK
    extra = -steps % size

    def blocks(x: Tensor, margin: int) -> Tensor:
        windows = F.pad(x, (0, 0, 0, 0, margin, extra + margin)).unfold(1, size + 2 * margin, size)
        return rearrange(windows, "b n h d t -> (b n) t h d").contiguous().transpose(1, 2)

    distance = (
        torch.arange(-reach, size + reach, device=mask.device)
        - torch.arange(size, device=mask.device)[:, None]
    )
    real = blocks(mask[..., None, None], reach).mT
    seen = (real & (distance.abs() <= reach)) | (distance == 0)  # A padded step sees itself.
    result = F.scaled_dot_product_attention(blocks(query, 0), blocks(key, reach), blocks(value, reach), seen)
    return rearrange(result, "(b n) h t d -> b (n t) h d", b=len(mask))[:, :steps]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, window: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.reach, self.dropout = heads, window // 2, nn.Dropout(dropout)
        for name in ("query", "key", "value"):
            self.add_module(f"{name}_conv", MaskedConv(Conv(width, width, 3, stride, width, bias=False)))
            self.add_module(f"{name}_norm", ChannelNorm(width))
            self.add_module(name, Conv(width, width))
        self.proj = Conv(width, width)

    @recomputed
    def _projected(self, name: str, x: Tensor, mask: Tensor) -> Tensor:
        conv, norm, linear = (self.get_submodule(name + part) for part in ("_conv", "_norm", ""))
        return rearrange(linear(norm(conv(x, mask))), "b (h d) t -> b t h d", h=self.heads)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        query, key, value = (self._projected(name, x, mask) for name in ("query", "key", "value"))
        if self.reach > 0:
            result = attend_nearby(query, key, value, mask, self.reach)
        else:
            result = attend(query, key, value, mask)
        return self.dropout(self.proj(result.flatten(2).mT)) * mask[:, None]


class TransformerBlock(nn.Module):
    checkpointable = True

    def __init__(
        self, width: int, heads: int, window: int, stride: int, dropout: float, drop_path: float
    ) -> None:
        super().__init__()
        self.stride = stride
        self.ln1, self.ln2 = ChannelNorm(width), ChannelNorm(width)
        self.attn = Attention(width, heads, window, stride, dropout)
        self.mlp = nn.Sequential(
            Conv(width, 4 * width),
            nn.GELU(),
            nn.Dropout(dropout),
            Conv(4 * width, width),
            nn.Dropout(dropout),
        )
        self.drop_path_attn, self.drop_path_mlp = (branch_scale(width, drop_path) for _ in range(2))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """`mask` is that of the output."""
        skip = pooled(x) if self.stride > 1 else x
        x = skip * mask[:, None] + self.drop_path_attn(self.attn(self.ln1(x), mask))
        return x + self.drop_path_mlp(self.mlp(self.ln2(x)) * mask[:, None])


@MODELS.register_module()
class Conv1DTransformerProj(Pyramid):
    def __init__(
        self,
        in_channels: PositiveInt | list[PositiveInt],
        out_channels: PositiveInt | list[PositiveInt],
        arch: tuple[PositiveInt, NonNegativeInt, NonNegativeInt] = (2, 2, 5),
        conv_cfg: ConvConfig = ConvConfig(),
        norm_cfg: NormConfig | None = LAYER_NORM,
        attn_cfg: AttentionConfig = AttentionConfig(),
        path_pdrop: Probability = 0.0,
        use_abs_pe: bool = False,
        max_seq_len: PositiveInt = 2304,
        input_pdrop: Probability = 0.0,
    ) -> None:
        slices = _slices(in_channels, out_channels)
        inputs, width = (each if isinstance(each, int) else sum(each) for each in (in_channels, out_channels))
        if width % attn_cfg.n_head:
            raise UserError(f"attn_cfg.n_head={attn_cfg.n_head} does not divide the width, {width}.")
        widths = [width if slices else inputs, *[width] * arch[0]]
        super().__init__(widths, conv_cfg.kernel_size, norm_cfg, use_abs_pe, max_seq_len)
        self.in_channels, self.num_levels = inputs, arch[2] + 1
        self.windows = per_level("attn_cfg.n_mha_win_size", attn_cfg.n_mha_win_size, self.num_levels)
        self.input_dropout = nn.Dropout1d(input_pdrop)
        self.slices = [each for each, _ in slices]
        self.proj = nn.ModuleList(MaskedConv(Conv(*each)) for each in slices)

        def block(window: int, stride: int) -> nn.Module:
            return TransformerBlock(width, attn_cfg.n_head, window, stride, conv_cfg.proj_pdrop, path_pdrop)

        self.stem = nn.ModuleList(block(self.windows[0], 1) for _ in range(arch[1]))
        self.branch = nn.ModuleList(block(window, 2) for window in self.windows[1:])

    def forward(self, x: Tensor, mask: Tensor) -> Levels:
        x, mask = self.padded(self.input_dropout(x), mask, (window // 2 * 2 for window in self.windows))
        if self.slices:
            parts = zip(self.proj, x.split(self.slices, dim=1), strict=True)
            x = torch.cat([conv(part, mask).mT for conv, part in parts], dim=2).mT
        return self.levels(x, mask)


def _slices(inputs: int | list[int], outputs: int | list[int]) -> list[tuple[int, int]]:
    if isinstance(inputs, int) and isinstance(outputs, int):
        return []
    if isinstance(inputs, int) or isinstance(outputs, int) or len(inputs) != len(outputs):
        raise UserError("in_channels and out_channels must be two numbers, or two lists of one length.")
    return list(zip(inputs, outputs, strict=True))
