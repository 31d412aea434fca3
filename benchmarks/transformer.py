"""Defines the model and data that `loop.py` gives every trainer.

It does not import ds-train, so that it does not slow the start of the other trainers.
"""

import torch
import torch.nn.functional as F
from jobs import report
from torch import Tensor, nn

WIDTH, DEPTH, TOKENS = 256, 8, 256
LR, CLIP = 1e-4, 1.0


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norm(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """A small transformer that returns its loss, and reports it in every step but the first."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(Block(WIDTH) for _ in range(DEPTH)))
        self.started = False

    def forward(self, tokens: Tensor) -> Tensor:
        loss = F.mse_loss(self.blocks(tokens), tokens.roll(1, dims=2))
        if self.started:
            report(loss=loss.item())
        self.started = True
        return loss


class Tokens(torch.utils.data.Dataset):
    """A data set of equal samples, so trainers that do the same work report the same loss in any order."""

    def __init__(self) -> None:
        self.tokens = torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return 10_000

    def __getitem__(self, index: int) -> Tensor:
        return self.tokens
