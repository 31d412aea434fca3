"""Defines a space-time transformer, which attends within each frame and then to earlier frames.

Tokens are (B, T, P, E): clips, frames, the patches of a frame, and channels.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ds_train.models.common.recompute import recomputed

MAX_HEADS = 65_535  # CUDA's attention kernels take at most this many heads in one call.
FEW_FRAMES, SMALL_HEAD = 8, 8
"""Up to this many frames and channels per head, attention over time does not use a fused kernel."""


def sinusoids(count: int, width: int, device: torch.device) -> Tensor:
    """Return sinusoidal position embeddings (count, width) in fp32, with sines and cosines alternating."""
    rates = 10000 ** -(torch.arange(0, width, 2, device=device) / width)
    angles = torch.arange(count, device=device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


def _position_widths(width: int) -> tuple[int, int, int]:
    """Return how many of the channels encode the column, the row and the frame."""
    time = width // 3 // 2 * 2
    column = (width - time) // 2 // 2 * 2
    return column, width - time - column, time


def spatial_table(rows: int, columns: int, width: int, device: torch.device) -> Tensor:
    """Return the position embeddings (P, E) of the patches, row by row. The frame's channels are 0."""
    column_width, row_width, time_width = _position_widths(width)
    across = sinusoids(columns, column_width, device).repeat(rows, 1)
    down = sinusoids(rows, row_width, device).repeat_interleave(columns, dim=0)
    return F.pad(torch.cat([across, down], dim=1), (0, time_width))


def temporal_table(frames: int, width: int, device: torch.device) -> Tensor:
    """Return the position embeddings (T, 1, E) of the frames. The column's and row's channels are 0."""
    time_width = _position_widths(width)[2]
    return F.pad(sinusoids(frames, time_width, device), (width - time_width, 0))[:, None]


class AddAndNorm(nn.Module):
    """Adds a branch to the residual stream, and applies RMS norm.

    The result has the weight's dtype, so under autocast the residual stream stays in fp32.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, branch: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.rms_norm((x + branch).to(self.weight.dtype), x.shape[-1:], self.weight, eps=1e-5)


def _attend_unfused(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute causal attention on (T, channels, heads) with elementwise operations.

    This is for few frames and small heads, where a fused kernel would spend a whole tile on each head.
    """
    frames, size, _ = query.shape
    causal_mask = query.new_full((frames, frames), -torch.inf).triu(1)[..., None]
    weights = ((query[:, None] * key).sum(dim=2) * size**-0.5 + causal_mask).softmax(dim=1).to(value.dtype)
    return (weights[:, :, None] * value).sum(dim=1).to(value.dtype)


class Attention(nn.Module):
    """Self-attention among a frame's patches or, if `temporal`, causally over each patch's frames."""

    def __init__(self, width: int, heads: int, *, temporal: bool) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm = AddAndNorm(width)
        self.heads, self.temporal = heads, temporal

    def forward(self, x: Tensor) -> Tensor:
        # For attention over time, the patches are folded into the heads, which needs no copy.
        layout, attend = "b (p a) t d" if self.temporal else "(b t) a p d", self._attend
        if self.temporal and x.shape[1] <= FEW_FRAMES and x.shape[3] <= SMALL_HEAD * self.heads:
            layout, attend = "t d (b p a)", _attend_unfused
        sizes = {"b": len(x), "t": x.shape[1], "a": self.heads}
        parts = (
            rearrange(project(x), f"b t p (a d) -> {layout}", **sizes)
            for project in (self.query, self.key, self.value)
        )
        mixed = rearrange(attend(*parts), f"{layout} -> b t p (a d)", **sizes)
        return self.norm(x, self.out(mixed))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Call the fused attention kernel, on `MAX_HEADS` heads at a time."""
        if query.shape[1] <= MAX_HEADS:
            return F.scaled_dot_product_attention(query, key, value, is_causal=self.temporal)
        parts = zip(*(tensor.split(MAX_HEADS, dim=1) for tensor in (query, key, value)), strict=True)
        return torch.cat([self._attend(*part) for part in parts], dim=1)


class FeedForward(nn.Module):
    """A gated feed-forward layer (SwiGLU), followed by the residual connection and norm."""

    recompute_cheap_ops = True

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.value = nn.Linear(width, hidden), nn.Linear(width, hidden)
        self.out = nn.Linear(hidden, width)
        self.norm = AddAndNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x, self._gated(self.gate(x), self.value(x)))

    @recomputed
    def _gated(self, gate: Tensor, value: Tensor) -> Tensor:
        return self.out(F.silu(gate) * value)


class Block(nn.Module):
    """Spatial attention, temporal attention and a feed-forward layer."""

    checkpointable = True

    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.spatial = Attention(width, heads, temporal=False)
        self.temporal = Attention(width, heads, temporal=True)
        # Two thirds give the three matrices as many weights as an ungated layer has in two.
        self.feed_forward = FeedForward(width, 2 * hidden // 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.feed_forward(self.temporal(self.spatial(x)))


class Transformer(nn.Module):
    """Embeds a grid of patches, adds position embeddings, and applies the blocks."""

    def __init__(self, inputs: int, width: int, heads: int, hidden: int, blocks: int) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, width)
        self.blocks = nn.Sequential(*(Block(width, heads, hidden) for _ in range(blocks)))

    def forward(self, grid: Tensor) -> Tensor:
        """Map (B, T, rows, columns, inputs) to (B, T, rows, columns, E)."""
        _, frames, rows, columns, _ = grid.shape
        width, dtype = self.embed.out_features, self.embed.weight.dtype
        table = spatial_table(rows, columns, width, grid.device) + temporal_table(frames, width, grid.device)
        x = self.embed(grid.flatten(2, 3).to(dtype)) + table.to(dtype)
        return self.blocks(x).unflatten(2, (rows, columns))
