"""Defines the layers of WF-VAE, which map (B, T, H, W, C) to (B, T, H, W, C).

Most also take a `Stream`, in which causal layers keep past frames while a video is processed in chunks.

With the channels last, layer norm needs no copy, frames fold into the batch for free, and convolutions get
the memory format that cuDNN and oneDNN prefer.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_train.models.common.norm import LayerNorm
from ds_train.models.common.recompute import recomputed
from ds_train.models.video_vae.stream import WHOLE_VIDEO, Stream

NORM_GROUPS = 32
TOO_SMALL_FOR_ONEDNN = 20_480
"""Up to this T * H * C, torch picks a far slower CPU kernel for a batch of one clip.

`CausalConv` avoids it by passing the clip's three-frame windows as a batch.
"""


class Chain(nn.ModuleList):
    """A sequence of layers like `nn.Sequential`, which also passes the stream to each."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(layers)

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        for layer in self:
            x = layer(x, stream)
        return x


class FrameConv(nn.Conv2d):
    """A 3x3 convolution within each frame. At stride 2 it pads only the right and bottom edges."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, 3, stride, padding=int(stride == 1))

    def forward(self, x: Tensor, stream: Stream = WHOLE_VIDEO) -> Tensor:
        if self.stride[0] == 2:
            x = F.pad(x, (0, 0, 0, 1, 0, 1))
        frames = super().forward(x.flatten(0, 1).permute(0, 3, 1, 2))
        return frames.permute(0, 2, 3, 1).unflatten(0, x.shape[:2])


class CausalConv(nn.Conv3d):
    """A 3x3x3 convolution that sees no later frame.

    A video is padded at its start with two copies of the first frame. A later chunk is padded with the end of
    the chunk before it.
    """

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, 3, stride, padding=(0, int(stride == 1), int(stride == 1)))

    def forward(self, x: Tensor, stream: Stream = WHOLE_VIDEO) -> Tensor:
        if self.stride[0] == 2:
            x = F.pad(x, (0, 0, 0, 1, 0, 1))
        past = stream.pop_cached(self)
        x = torch.cat([x[:, :1].expand(-1, 2, -1, -1, -1) if past is None else past, x], dim=1)
        stream.cache(self, x[:, self.stride[0] - 3 :])
        if x.is_cpu and len(x) == 1 and x[0, :, :, 0].numel() <= TOO_SMALL_FOR_ONEDNN:
            frames_by_lag = [x[0, lag : x.shape[1] - 2 + lag : self.stride[0]] for lag in range(3)]
            windows = torch.stack(frames_by_lag, dim=1)
            return super().forward(windows.permute(0, 4, 1, 2, 3)).permute(2, 0, 3, 4, 1)
        return super().forward(x.permute(0, 4, 1, 2, 3)).permute(0, 2, 3, 4, 1)


Conv = type[FrameConv] | type[CausalConv]


class GroupNorm(nn.GroupNorm):
    """Group norm with the channels last, over each frame if `per_frame` and otherwise over the whole clip."""

    def __init__(self, channels: int, per_frame: bool) -> None:
        super().__init__(NORM_GROUPS, channels, eps=1e-6)
        self.per_frame = per_frame

    def forward(self, x: Tensor) -> Tensor:
        samples = x.flatten(0, 1) if self.per_frame else x
        return super().forward(samples.movedim(-1, 1)).movedim(1, -1).reshape(x.shape)


@dataclass(frozen=True)
class LayerOptions:
    """The layer options that are the same throughout one model."""

    norm_type: Literal["layernorm", "groupnorm"]
    dropout: float
    attention: bool
    """Whether the lowest resolution has an attention layer."""
    linear_in_time: bool
    """Whether time is upsampled by linear interpolation, and not by repeating frames."""

    def norm(self, channels: int, per_frame: bool = False) -> nn.Module:
        if self.norm_type == "groupnorm":
            return GroupNorm(channels, per_frame)
        return LayerNorm(channels, eps=1e-6)


class Residual(nn.Module):
    """A residual block that applies norm, SiLU and a convolution twice."""

    checkpointable = True
    recompute_cheap_ops = True

    def __init__(self, inputs: int, outputs: int, options: LayerOptions, conv: Conv = CausalConv) -> None:
        super().__init__()
        self.norm1 = options.norm(inputs, per_frame=conv is FrameConv)
        self.conv1 = conv(inputs, outputs)
        self.norm2 = options.norm(outputs, per_frame=conv is FrameConv)
        self.conv2 = conv(outputs, outputs)
        self.shortcut = nn.Linear(inputs, outputs) if inputs != outputs else None
        self.dropout = options.dropout

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        # A chunk's convolutions cannot be recomputed, since each takes its past frames out of the stream.
        unit = self._unit if stream.memory is not None else self._recomputed_unit
        hidden = unit(x, self.norm1, 0.0, self.conv1, stream)
        hidden = unit(hidden, self.norm2, self.dropout, self.conv2, stream)
        return hidden + (x if self.shortcut is None else self.shortcut(x))

    def _unit(self, x: Tensor, norm: nn.Module, dropout: float, conv: nn.Module, stream: Stream) -> Tensor:
        return conv(F.dropout(F.silu(norm(x)), dropout, self.training), stream)

    _recomputed_unit = recomputed(_unit)


class Attention(nn.Module):
    """Single-head self-attention among the positions of each frame, with a residual connection."""

    checkpointable = True

    def __init__(self, channels: int, options: LayerOptions) -> None:
        super().__init__()
        self.norm = options.norm(channels)
        self.query, self.key, self.value, self.out = (nn.Linear(channels, channels) for _ in range(4))

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        tokens = self.norm(x).flatten(2, 3)  # (B, T, HW, C): the fused kernels treat the frames as heads.
        mixed = F.scaled_dot_product_attention(self.query(tokens), self.key(tokens), self.value(tokens))
        return x + self.out(mixed).unflatten(2, x.shape[2:4])


class FrameUpsample(nn.Module):
    """Doubles height and width by repetition."""

    checkpointable = True

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = FrameConv(channels, channels)

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        return self.conv(_repeat(_repeat(x, axis=2), axis=3))


class CausalUpsample(nn.Module):
    """Doubles height and width by linear interpolation, and doubles every frame but the video's first."""

    checkpointable = True

    def __init__(self, channels: int, options: LayerOptions) -> None:
        super().__init__()
        self.conv = CausalConv(channels, channels)
        self.linear_in_time = options.linear_in_time

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        if not stream.first:
            x = self._double_time(x, stream)
        elif x.shape[1] > 1:
            x = torch.cat([x[:, :1], self._double_time(x[:, 1:], stream)], dim=1)
        return self.conv(_interpolate(_interpolate(x, axis=2), axis=3), stream)

    def _double_time(self, x: Tensor, stream: Stream) -> Tensor:
        if not self.linear_in_time:
            return _repeat(x, axis=1)
        # A chunk's last output frame depends on the next chunk, so it is returned with that chunk.
        if (previous := stream.pop_cached(self)) is not None:
            x = torch.cat([previous, x], dim=1)
        stream.cache(self, x[:, -1:])
        return _interpolate(x, axis=1)[:, int(previous is not None) : None if stream.last else -1]


def _interleave(even: Tensor, odd: Tensor, axis: int) -> Tensor:
    return torch.stack([even, odd], dim=axis + 1).flatten(axis, axis + 1)


def _repeat(x: Tensor, axis: int) -> Tensor:
    return _interleave(x, x, axis)


def _interpolate(x: Tensor, axis: int) -> Tensor:
    """Double an axis by linear interpolation.

    Unlike that of `F.interpolate` on CUDA, its backward pass is deterministic.
    """
    length = x.shape[axis]
    padded = torch.cat([x.narrow(axis, 0, 1), x, x.narrow(axis, -1, 1)], dim=axis)
    before, after = padded.narrow(axis, 0, length), padded.narrow(axis, 2, length)
    return _interleave(x.lerp(before, 0.25), x.lerp(after, 0.25), axis)
