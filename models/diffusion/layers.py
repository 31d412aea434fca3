"""Defines the layers that RVD's U-Net, context network and predictor share, on pictures (N, C, H, W)."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ds_train.models.common.norm import LayerNorm

NORM_GROUPS = 8
LEAKY_SLOPE = 0.2
HEADS, HEAD_WIDTH = 4, 16
"""The number of attention heads, and the channels of each."""


class ConvNormAct(nn.Module):
    """A 3x3 convolution, group norm and leaky ReLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(NORM_GROUPS, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        return F.leaky_relu(self.norm(x).to(x.dtype), LEAKY_SLOPE)  # CUDA autocast would stay in fp32.


class Residual(nn.Module):
    """A residual block. With `step_width`, it adds the diffusion step's embedding between its halves."""

    checkpointable = True

    def __init__(self, inputs: int, outputs: int, step_width: int | None = None) -> None:
        super().__init__()
        self.first, self.second = ConvNormAct(inputs, outputs), ConvNormAct(outputs, outputs)
        self.step = nn.Linear(step_width, outputs) if step_width else None
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, embedding: Tensor | None = None) -> Tensor:
        hidden = self.first(x)
        if self.step is not None and embedding is not None:
            hidden = hidden + self.step(F.leaky_relu(embedding, LEAKY_SLOPE))[..., None, None]
        return self.second(hidden) + self.shortcut(x)


class LinearAttention(nn.Module):
    """Self-attention whose cost is linear in the number of pixels, with a residual connection."""

    checkpointable = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * HEADS * HEAD_WIDTH, bias=False)
        self.out = nn.Linear(HEADS * HEAD_WIDTH, width)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.qkv(self.norm(rearrange(x, "n c h w -> n (h w) c")))
        query, key, value = rearrange(projected, "n p (three a d) -> three n a p d", three=3, a=HEADS)
        summary = key.softmax(dim=2).mT @ value * HEAD_WIDTH**-0.5
        mixed = self.out(rearrange(query @ summary, "n a p d -> n p (a d)"))
        return x + rearrange(mixed, "n (h w) c -> n c h w", h=x.shape[2])


class ConvGRU(nn.Module):
    """A gated recurrent unit whose gates are convolutions."""

    checkpointable = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gates = nn.Conv2d(2 * width, 2 * width, 3, padding=1)
        self.candidate = nn.Conv2d(2 * width, width, 3, padding=1)

    def forward(self, clip: Tensor, state: Tensor | None) -> Tensor:
        """Return the state after each frame of a clip. Both are (B, T, C, H, W)."""
        state = torch.zeros_like(clip[:, 0]) if state is None else state
        states = []
        for x in clip.unbind(dim=1):
            reset, update = self.gates(torch.cat([x, state], dim=1)).sigmoid().chunk(2, dim=1)
            candidate = self.candidate(torch.cat([x, reset * state], dim=1)).tanh()
            states.append(state := state + update * (candidate - state))
        return torch.stack(states, dim=1)
