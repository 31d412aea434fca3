"""Defines the transformer block of the Robo3R network, and its 2D rotary position embedding (RoPE)."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ds_train.models.common.norm import LayerNorm


def learnt_tokens(*shape: int) -> nn.Parameter:
    """Return a parameter for tokens that stand for no patch, such as registers. It starts near 0."""
    return nn.Parameter(1e-6 * torch.randn(shape))


def rope_angles(rows: int, columns: int, head_size: int, base: float, device: torch.device) -> Tensor:
    """Return the rotary embedding's angles for a grid of patches, as (patches, 2, head_size / 4).

    The first half of a head's channels is rotated by the patch's row, and the second half by its column.
    Both count from 1, since position 0 is that of the tokens that are no patches.
    """
    positions = torch.cartesian_prod(*(torch.arange(1, side + 1, device=device) for side in (rows, columns)))
    return positions.unsqueeze(-1) * base ** (-torch.arange(0, head_size, 4, device=device) / head_size)


def prepend_zero_angles(count: int, angles: Tensor) -> Tensor:
    """Prepend zero angles for this many leading tokens, which are not patches and have no position."""
    return F.pad(angles, (0, 0, 0, 0, count, 0))


def _rotate_pairs(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Rotate pairs of channels, given the cosines of their angles and the sines as (-sin, sin)."""
    pairs = x.unflatten(-1, (2, 2, -1))  # The axes are (row or column, member of a pair, frequency).
    return (pairs * cos).addcmul(pairs.flip(-2), signed_sin).flatten(-3).to(x.dtype)


class Attention(nn.Module):
    """Multi-head self-attention, with optional norms on queries and keys, and RoPE if given `angles`."""

    def __init__(self, width: int, heads: int, qk_norm: bool) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.q_norm, self.k_norm = (LayerNorm(width // heads) if qk_norm else nn.Identity() for _ in "qk")
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, angles: Tensor | None) -> Tensor:
        query, key, value = rearrange(self.qkv(x), "b l (three h d) -> three b h l d", three=3, h=self.heads)
        query, key = self.q_norm(query), self.k_norm(key)
        if angles is not None:
            cos, signed_sin = angles.cos().unsqueeze(-2), torch.stack([-angles, angles], dim=-2).sin()
            query, key = _rotate_pairs(query, cos, signed_sin), _rotate_pairs(key, cos, signed_sin)
        return self.proj(rearrange(F.scaled_dot_product_attention(query, key, value), "b h l d -> b l (h d)"))


class LayerScale(nn.Module):
    """Multiplies each channel by a learnt factor, which starts at `gain`."""

    def __init__(self, width: int, gain: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), gain))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class Block(nn.Module):
    """A pre-norm transformer block. With `gain`, each branch has a `LayerScale` that starts at that value."""

    checkpointable = True  # The engine may recompute its activations.

    def __init__(
        self, width: int, heads: int, mlp_ratio: float, *, gain: float | None = None, qk_norm: bool = False
    ) -> None:
        super().__init__()
        hidden = int(width * mlp_ratio)
        self.norm1 = LayerNorm(width, eps=1e-6)
        self.attn = Attention(width, heads, qk_norm)
        self.norm2 = LayerNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(width, hidden), act=nn.GELU(), fc2=nn.Linear(hidden, width))
        )
        self.ls1, self.ls2 = (nn.Identity() if gain is None else LayerScale(width, gain) for _ in range(2))

    def forward(self, x: Tensor, angles: Tensor | None = None) -> Tensor:
        """Transform tokens (B, L, width). They must be fp32, or what a small gain adds would round away."""
        x = x + self.ls1(self.attn(self.norm1(x), angles))
        return x + self.ls2(self.mlp(self.norm2(x)))
