"""What a batch of scenes should give. The dense maps are made on the device, which spares the loaders."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ds_train.models.reconstruction.geometry import unprojected
from ds_train.models.reconstruction.parts import CODES
from ds_train.task import Batch


@dataclass(frozen=True)
class Targets:
    points: Tensor
    """(B, N, H, W, 3) in metres, in each view's own camera. 0 where they are not valid."""
    valid: Tensor
    poses: Tensor
    intrinsics: Tensor
    """(B, N, 4): fx, fy, cx and cy in pixels."""
    masks: dict[str, Tensor]
    has_masks: Tensor
    """(B,). A sample without them has empty ones."""
    keypoints: Tensor
    """(B, N, K, 2): column and row, or -1 for one that is out of the picture."""
    heat_maps: Tensor
    """(B, N, H, W, K)."""
    has_keypoints: Tensor

    @classmethod
    def of(cls, batch: Batch, parts: tuple[str, ...], keypoints: int, radius: int) -> Self:
        depth, given = batch["depth"], batch["keypoints"]
        if given.shape[2] != keypoints:  # The data or the model has none.
            given = depth.new_full((*depth.shape[:2], keypoints, 2), torch.nan)
        shown, maps = heat_maps(given, depth.shape[2], depth.shape[3], radius)
        return cls(
            points=unprojected(depth, batch["intrinsics"]),
            valid=depth > 0,
            poses=batch["poses"],
            intrinsics=batch["intrinsics"],
            masks={part: batch["mask"] == CODES[part] for part in parts},
            has_masks=batch["has_mask"],
            keypoints=shown,
            heat_maps=maps,
            has_keypoints=batch["has_keypoints"],
        )


def heat_maps(keypoints: Tensor, height: int, width: int, radius: int) -> tuple[Tensor, Tensor]:
    """A bell around each keypoint's pixel. One that the border would cut counts as out of the picture."""
    x, y = keypoints.trunc().unbind(-1)
    inside = (radius <= x) & (x < width - radius - 1) & (radius <= y) & (y < height - radius - 1)

    def bell(centres: Tensor, side: int) -> Tensor:
        distance = torch.arange(side, device=centres.device)[:, None] - centres.unsqueeze(-2)
        near = (distance.abs() <= radius) & inside.unsqueeze(-2)
        return (-2 * (distance / radius).square()).exp().where(near, 0)

    maps = bell(y, height).unsqueeze(-2) * bell(x, width).unsqueeze(-3)
    return keypoints.where(inside.unsqueeze(-1), -1), maps
