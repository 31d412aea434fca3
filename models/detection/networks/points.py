"""The points of a pyramid, and which action each should find."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from ds_train.errors import UserError
from ds_train.registry import MODELS

SIMILAR_LENGTH = 1e-3


@MODELS.register_module()
class PointGenerator(nn.Module):
    def __init__(
        self,
        strides: list[PositiveInt],
        regression_range: list[tuple[NonNegativeFloat, NonNegativeFloat]],
        use_offset: bool = False,
    ) -> None:
        super().__init__()
        if len(strides) != len(regression_range):
            raise UserError(
                f"strides has {len(strides)} entries and regression_range {len(regression_range)}. "
                "Give both one for each level."
            )
        self.strides, self.ranges, self.offset = strides, regression_range, use_offset / 2

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        """(P, 4): the step, the least and the greatest reach, and the stride."""
        points = []
        for level, stride, reach in zip(levels, self.strides, self.ranges, strict=True):
            steps = (torch.arange(level.shape[-1], device=level.device).float() + self.offset) * stride
            points.append(
                torch.stack([steps, *(torch.full_like(steps, each) for each in (*reach, stride))], 1)
            )
        return torch.cat(points)


class Targets(NamedTuple):
    classes: Tensor
    """bool (B, P, K)"""
    distances: Tensor
    """(B, P, 2) to the start and the end, in strides. They are 1 where a point has no action."""


def assign(
    points: Tensor, segments: Tensor, labels: Tensor, classes: int, radius: float | None, only_shortest: bool
) -> Targets:
    """`segments` (B, N, 2) are in steps. `labels` (B, N) are -1 where a sample has fewer than N."""
    step, low, high, stride = points[:, None].unbind(-1)
    start, end = segments[:, None].unbind(-1)
    before, after, centre = step - start, end - step, (start + end) / 2
    reach = torch.maximum(before, after)
    fits = (before > 0) & (after > 0) & (low <= reach) & (reach <= high) & (labels[:, None] >= 0)  # (B, P, N)
    if radius is not None:
        fits &= (centre - radius * stride < step) & (step < centre + radius * stride)
    lengths = torch.where(fits, end - start, torch.inf)
    shortest, chosen = lengths.min(dim=2, keepdim=True)
    marked = fits & (lengths <= shortest + SIMILAR_LENGTH) if only_shortest else fits
    one_hot = labels[..., None] == torch.arange(classes, device=labels.device)
    distances = torch.cat([before.gather(2, chosen), after.gather(2, chosen)], dim=2) / stride
    return Targets(marked.float() @ one_hot.float() > 0, torch.where(shortest.isfinite(), distances, 1))
