"""The three parts of a scene, each of which has a point map and a mask of its own."""

from collections.abc import Mapping

import torch
from torch import Tensor

PARTS = ("robot", "object", "table")
CODES = {"robot": 100, "object": 150, "table": 50}
"""Their values in a mask file. The background is 0."""


def merged_points(outputs: Mapping[str, Tensor], masks: Mapping[str, Tensor]) -> Tensor:
    """Each part's points where its mask is set, and elsewhere the common ones. A later part wins."""
    points = outputs["local_points"]
    for part in masks:
        points = torch.where(masks[part].unsqueeze(-1), outputs[f"{part}_point"], points)
    return points


def predicted_masks(outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {part: outputs[f"{part}_mask"] > 0.5 for part in PARTS if f"{part}_mask" in outputs}


def coded(masks: Mapping[str, Tensor], shape: torch.Size) -> Tensor:
    """The masks as a file holds them."""
    codes = torch.zeros(shape, dtype=torch.uint8)
    for part, mask in masks.items():
        codes = codes.masked_fill(mask, CODES[part])
    return codes
