"""Finite scalar quantisation. Digits are found in fp32 and ids in integers, whatever the precision."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Quantizer:
    """Each of `dimensions` coordinates takes one of `bins` levels, evenly spaced from -1 to 1."""

    dimensions: int
    bins: int

    @property
    def vocabulary(self) -> int:
        return self.bins**self.dimensions

    def quantize(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """The levels (..., L), through whose rounding gradients pass unchanged, and the ids (...)."""
        bounded = latents.float().tanh()
        digits = ((bounded.detach() + 1) * (self.bins - 1) / 2).round().long()
        ids = (digits * self._place_values(digits.device)).sum(dim=-1)
        return self._of_digits(digits) + (bounded - bounded.detach()), ids

    def levels(self, ids: Tensor) -> Tensor:
        return self._of_digits(ids[..., None] // self._place_values(ids.device) % self.bins)

    def _of_digits(self, digits: Tensor) -> Tensor:
        return 2 * digits.float() / (self.bins - 1) - 1

    def _place_values(self, device: torch.device) -> Tensor:
        return self.bins ** torch.arange(self.dimensions, device=device)
