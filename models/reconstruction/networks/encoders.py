"""Defines the encoders that turn pictures and the robot's joint values into tokens."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ds_train.models.common.norm import LayerNorm
from ds_train.models.reconstruction.networks.blocks import Block, learnt_tokens


class ImageEncoder(nn.Module):
    """DINOv2, a vision transformer. Its position embeddings are for `grid` x `grid` patches."""

    def __init__(
        self,
        width: int,
        heads: int,
        mlp_ratio: float,
        *,
        depth: int,
        patch_size: int,
        grid: int,
        registers: int,
        antialias: bool,
    ) -> None:
        super().__init__()
        self.grid, self.antialias = grid, antialias
        self.cls_token = learnt_tokens(1, 1, width)
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + grid**2, width))
        self.register_tokens = learnt_tokens(1, registers, width) if registers else None
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, width, patch_size, patch_size)))
        self.blocks = nn.ModuleList(Block(width, heads, mlp_ratio, gain=1.0) for _ in range(depth))
        self.norm = LayerNorm(width, eps=1e-6)

    def forward(self, images: Tensor) -> Tensor:
        """Map normalised pictures (B, 3, H, W) to patch tokens (B, patches, width), row by row."""
        patches = self.patch_embed(images)
        patches = patches.flatten(2).mT + self._positions(*patches.shape[2:])
        prefix = self.cls_token.float() + self.pos_embed[:, :1]
        if self.register_tokens is not None:
            prefix = torch.cat([prefix, self.register_tokens.float()], dim=1)
        x = torch.cat([prefix.expand(len(images), -1, -1), patches], dim=1)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)[:, prefix.shape[1] :]

    def _positions(self, rows: int, columns: int) -> Tensor:
        """Resize the position embeddings to this grid of patches, as (patches, width).

        The bicubic resizing is done as two matrix products, since torch's own has no deterministic gradient
        on a GPU.
        """
        table = rearrange(self.pos_embed[0, 1:].float(), "(r c) d -> d r c", r=self.grid)
        with torch.autocast(table.device.type, enabled=False):
            identity = torch.eye(self.grid, device=table.device)[None, None]
            down, across = (
                F.interpolate(identity, (side, self.grid), mode="bicubic", antialias=self.antialias)[0, 0]
                for side in (rows, columns)
            )
            return (down @ table @ across.T).flatten(1).T


class StateEncoder(nn.Sequential):
    """An MLP with a final layer norm, which embeds the robot's joint values.

    It outputs 0 at first, because the norm's weight starts at 0. If the linear layers started at 0 instead,
    they would never learn.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for number, (inputs, outputs) in enumerate(itertools.pairwise(sizes), 1):
            layers |= {f"fc{number}": nn.Linear(inputs, outputs), f"act{number}": nn.GELU()}
        layers.popitem()
        layers["norm"] = norm = LayerNorm(sizes[-1], eps=1e-6)
        nn.init.zeros_(norm.weight)
        super().__init__(layers)

    @torch.no_grad()
    def reinitialise_if_zero(self) -> bool:
        """Reinitialise the linear layers if any is all zeros, and return whether that was so.

        The original's training leaves them at 0. The norm is set so that the output stays the same.
        """
        linears, norm = [layer for layer in self if isinstance(layer, nn.Linear)], self.get_submodule("norm")
        if all(layer.weight.any() for layer in linears):
            return False
        norm.get_parameter("bias").copy_(self(torch.zeros(linears[0].in_features)))
        norm.get_parameter("weight").zero_()
        for layer in linears:
            layer.reset_parameters()
        return True
