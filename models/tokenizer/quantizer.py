"""Implements finite scalar quantisation (FSQ), which rounds each coordinate of a latent to a few levels.

The index of a coordinate's level is its digit, and a token's id is the number that its digits spell in base
`bins`. Digits are computed in fp32 and ids in integers, whatever the precision of training.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Quantizer:
    """Rounds each of `dimensions` coordinates to one of `bins` levels, evenly spaced from -1 to 1."""

    dimensions: int
    bins: int

    def quantize(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rounded latents (..., dimensions) and their ids (...).

        Gradients pass through the rounding unchanged, which is the straight-through estimator.
        """
        bounded = latents.float().tanh()
        digits = ((bounded.detach() + 1) * (self.bins - 1) / 2).round().long()
        ids = (digits * self._place_values(digits.device)).sum(dim=-1)
        return self._digits_to_levels(digits) + (bounded - bounded.detach()), ids

    def levels(self, ids: Tensor) -> Tensor:
        """Return the rounded latents (..., dimensions) that ids stand for."""
        return self._digits_to_levels(ids[..., None] // self._place_values(ids.device) % self.bins)

    def _digits_to_levels(self, digits: Tensor) -> Tensor:
        return 2 * digits.float() / (self.bins - 1) - 1

    def _place_values(self, device: torch.device) -> Tensor:
        return self.bins ** torch.arange(self.dimensions, device=device)
