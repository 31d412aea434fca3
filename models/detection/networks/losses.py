"""Each gives one value per element or per pair of segments (..., 2), and leaves the sum to the head."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from ds_train.registry import MODELS


@MODELS.register_module()
class FocalLoss(nn.Module):
    def __init__(
        self, alpha: Annotated[float, Field(ge=0, le=1)] = 0.25, gamma: NonNegativeFloat = 2.0
    ) -> None:
        super().__init__()
        self.alpha, self.gamma = alpha, gamma

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        score = logits.sigmoid()
        miss = score * (1 - target) + (1 - score) * target
        balance = self.alpha * target + (1 - self.alpha) * (1 - target)
        return (
            balance * miss**self.gamma * F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        )


def _lengths(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the intersection, the union and the hull."""
    (a0, a1), (b0, b1) = a.unbind(-1), b.unbind(-1)
    common = (torch.minimum(a1, b1) - torch.maximum(a0, b0)).clamp(min=0)
    return common, (a1 - a0) + (b1 - b0) - common, torch.maximum(a1, b1) - torch.minimum(a0, b0)


@MODELS.register_module()
class DIOULoss(nn.Module):
    def forward(self, segments: Tensor, target: Tensor) -> Tensor:
        common, union, hull = _lengths(segments, target)
        apart = segments.mean(dim=-1) - target.mean(dim=-1)
        return 1 - common / union.clamp(min=1e-7) + apart.square() / hull.square().clamp(min=1e-7)


@MODELS.register_module()
class GIOULoss(nn.Module):
    def forward(self, segments: Tensor, target: Tensor) -> Tensor:
        common, union, hull = _lengths(segments, target)
        return 1 - common / union.clamp(min=1e-6) + (hull - union) / (hull + 1e-6)
