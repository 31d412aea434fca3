"""Names the three parts of a scene, and combines the model's outputs for them.

The model predicts a mask and a point map for each part, beside one point map for the whole scene.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

PARTS = ("robot", "object", "table")
MASK_CODES = {"robot": 100, "object": 150, "table": 50}
"""Each part's pixel value in a mask file. The background is 0."""


def merged_points(outputs: Mapping[str, Tensor], masks: Mapping[str, Tensor]) -> Tensor:
    """Return each part's points inside its mask, and the whole scene's points elsewhere.

    Where masks overlap, the later part wins.
    """
    points = outputs["local_points"]
    for part in masks:
        points = torch.where(masks[part].unsqueeze(-1), outputs[f"{part}_point"], points)
    return points


def predicted_masks(outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Threshold the model's probabilities to a boolean mask for each part."""
    return {part: outputs[f"{part}_mask"] > 0.5 for part in PARTS if f"{part}_mask" in outputs}


def masks_to_codes(masks: Mapping[str, Tensor], shape: torch.Size) -> Tensor:
    """Combine the parts' masks into one uint8 map of `MASK_CODES`, as a mask file holds it."""
    codes = torch.zeros(shape, dtype=torch.uint8)
    for part, mask in masks.items():
        codes[mask] = MASK_CODES[part]
    return codes
