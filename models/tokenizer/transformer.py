"""A transformer on tokens (B, T, P, E) that attends within each frame, and then back in time."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ds_train.models.common.recompute import recomputed

MOST_HEADS = 65_535  # What CUDA's attention kernels take in one call.
FEW_FRAMES, SMALL_HEAD = 8, 8


def sinusoids(count: int, width: int, device: torch.device) -> Tensor:
    """(count, width) in fp32, with sines and cosines in turn."""
    rates = 10000 ** -(torch.arange(0, width, 2, device=device) / width)
    angles = torch.arange(count, device=device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


def _widths(width: int) -> tuple[int, int, int]:
    """The channels that tell the column, the row and the time."""
    time = width // 3 // 2 * 2
    column = (width - time) // 2 // 2 * 2
    return column, width - time - column, time


def spatial_table(rows: int, columns: int, width: int, device: torch.device) -> Tensor:
    """(P, E), with the patches row by row."""
    for_column, for_row, for_time = _widths(width)
    across = sinusoids(columns, for_column, device).repeat(rows, 1)
    down = sinusoids(rows, for_row, device).repeat_interleave(columns, dim=0)
    return F.pad(torch.cat([across, down], dim=1), (0, for_time))


def temporal_table(frames: int, width: int, device: torch.device) -> Tensor:
    """(T, 1, E)."""
    for_time = _widths(width)[2]
    return F.pad(sinusoids(frames, for_time, device), (width - for_time, 0))[:, None]


class AddAndNorm(nn.Module):
    """The residual stream has the weights' dtype, so autocast leaves it in fp32."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, branch: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.rms_norm((x + branch).to(self.weight.dtype), x.shape[-1:], self.weight, eps=1e-5)


def _attend_briefly(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Causal attention on (T, size, heads). A fused kernel would spend a whole tile on each tiny head."""
    frames, size, _ = query.shape
    later = query.new_full((frames, frames), -torch.inf).triu(1)[..., None]
    weights = ((query[:, None] * key).sum(dim=2) * size**-0.5 + later).softmax(dim=1).to(value.dtype)
    return (weights[:, :, None] * value).sum(dim=1).to(value.dtype)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, *, temporal: bool) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm = AddAndNorm(width)
        self.heads, self.temporal = heads, temporal

    def forward(self, x: Tensor) -> Tensor:
        # In time, each patch counts as further heads. The fused kernels then get views, without a copy.
        layout, attend = "b (p a) t d" if self.temporal else "(b t) a p d", self._attend
        if self.temporal and x.shape[1] <= FEW_FRAMES and x.shape[3] <= SMALL_HEAD * self.heads:
            layout, attend = "t d (b p a)", _attend_briefly
        sizes = {"b": len(x), "t": x.shape[1], "a": self.heads}
        parts = (
            rearrange(project(x), f"b t p (a d) -> {layout}", **sizes)
            for project in (self.query, self.key, self.value)
        )
        mixed = rearrange(attend(*parts), f"{layout} -> b t p (a d)", **sizes)
        return self.norm(x, self.out(mixed))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if query.shape[1] <= MOST_HEADS:
            return F.scaled_dot_product_attention(query, key, value, is_causal=self.temporal)
        parts = zip(*(each.split(MOST_HEADS, dim=1) for each in (query, key, value)), strict=True)
        return torch.cat([self._attend(*part) for part in parts], dim=1)


class FeedForward(nn.Module):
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
    checkpointable = True

    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.spatial = Attention(width, heads, temporal=False)
        self.temporal = Attention(width, heads, temporal=True)
        self.feed_forward = FeedForward(width, 2 * hidden // 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.feed_forward(self.temporal(self.spatial(x)))


class Transformer(nn.Module):
    def __init__(self, inputs: int, width: int, heads: int, hidden: int, blocks: int) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, width)
        self.blocks = nn.Sequential(*(Block(width, heads, hidden) for _ in range(blocks)))

    def forward(self, grid: Tensor) -> Tensor:
        """(B, T, rows, columns, inputs) to (B, T, rows, columns, E)."""
        _, frames, rows, columns, _ = grid.shape
        width, dtype = self.embed.out_features, self.embed.weight.dtype
        table = spatial_table(rows, columns, width, grid.device) + temporal_table(frames, width, grid.device)
        x = self.embed(grid.flatten(2, 3).to(dtype)) + table.to(dtype)
        return self.blocks(x).unflatten(2, (rows, columns))
