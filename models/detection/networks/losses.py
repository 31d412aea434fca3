"""Defines the classification and regression losses of the detection heads.

Each returns one value per logit, or per pair of segments (..., 2) of start and end. The head sums them.
IoU is the length of two segments' intersection over that of their union.
"""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from ds_train.models.common.ranges import Fraction
from ds_train.registry import MODELS


@MODELS.register_module()
class FocalLoss(nn.Module):
    """The sigmoid focal loss: cross-entropy that `gamma` lowers for easy cases. `alpha` weights positives."""

    def __init__(self, alpha: Fraction = 0.25, gamma: NonNegativeFloat = 2.0) -> None:
        super().__init__()
        self.alpha, self.gamma = alpha, gamma

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        score = logits.sigmoid()
        miss = score * (1 - target) + (1 - score) * target
        balance = self.alpha * target + (1 - self.alpha) * (1 - target)
        weight = balance * miss**self.gamma
        return weight * F.binary_cross_entropy_with_logits(logits, target, reduction="none")


def _lengths(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the lengths of two segments' intersection, union and hull (the shortest segment around both)."""
    (a0, a1), (b0, b1) = a.unbind(-1), b.unbind(-1)
    intersection = (torch.minimum(a1, b1) - torch.maximum(a0, b0)).clamp(min=0)
    return intersection, (a1 - a0) + (b1 - b0) - intersection, torch.maximum(a1, b1) - torch.minimum(a0, b0)


@MODELS.register_module()
class DIOULoss(nn.Module):
    """The distance-IoU loss: 1 - IoU, plus the squared distance of the centres relative to the hull."""

    def forward(self, segments: Tensor, target: Tensor) -> Tensor:
        intersection, union, hull = _lengths(segments, target)
        offset = segments.mean(dim=-1) - target.mean(dim=-1)
        return 1 - intersection / union.clamp(min=1e-7) + offset.square() / hull.square().clamp(min=1e-7)


@MODELS.register_module()
class GIOULoss(nn.Module):
    """The generalised IoU loss: 1 - IoU, plus the share of the hull that neither segment covers."""

    def forward(self, segments: Tensor, target: Tensor) -> Tensor:
        intersection, union, hull = _lengths(segments, target)
        return 1 - intersection / union.clamp(min=1e-6) + (hull - union) / (hull + 1e-6)
