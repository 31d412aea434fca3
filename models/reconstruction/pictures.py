"""Draws depth, masks and keypoints as uint8 pictures (N, H, W, 3), one for each of N views."""

import colorsys
from collections.abc import Mapping, Sequence

import torch
from einops import rearrange
from torch import Tensor

_NEAR_TO_FAR = ((255, 240, 160), (245, 130, 40), (180, 50, 120), (40, 30, 130))
_PART_COLOURS = {"robot": (60, 140, 255), "object": (255, 120, 30), "table": (70, 190, 90)}


def tile(columns: Sequence[Tensor]) -> Tensor:
    """Tile the pictures into one, with a row for each view and a column for each item of `columns`."""
    return rearrange([column.cpu() for column in columns], "column n h w c -> (n h) (column w) c")


def depth_picture(depth: Tensor, valid: Tensor, reference: Tensor) -> Tensor:
    """Colour depth from light (near) to dark (far), and black where it is not `valid`.

    The colours span the 2nd to the 98th percentile of the depths in `reference`.
    """
    ordered = reference[reference.isfinite()].sort().values.cpu()
    near, far = ordered[[len(ordered) // 50, -1 - len(ordered) // 50]] if len(ordered) else (0, 1)
    position = ((depth.cpu() - near) / (far - near + 1e-9)).nan_to_num().clamp(0, 1) * (len(_NEAR_TO_FAR) - 1)
    blend = (1 - (position.unsqueeze(-1) - torch.arange(len(_NEAR_TO_FAR))).abs()).clamp(min=0)
    colours = (blend.unsqueeze(-1) * torch.tensor(_NEAR_TO_FAR)).sum(-2)
    return (colours * valid.cpu().unsqueeze(-1)).round().byte()


def mask_picture(images: Tensor, masks: Mapping[str, Tensor]) -> Tensor:
    """Dim the pictures, and tint each part's pixels in that part's colour."""
    picture = dimmed = images.cpu() // 3
    for part, mask in masks.items():
        tinted = dimmed + (torch.tensor(_PART_COLOURS[part]) * 2 // 3).byte()
        picture = torch.where(mask.cpu().unsqueeze(-1), tinted, picture)
    return picture


def keypoint_picture(images: Tensor, keypoints: Tensor) -> Tensor:
    """Draw the keypoints (N, K, 2) as dots of different colours. A keypoint at -1 is not drawn."""
    picture, (height, width) = images.cpu().clone(), images.shape[1:3]
    radius = max(1.2, min(height, width) / 90)
    for number, positions in enumerate(keypoints.cpu().unbind(1)):
        x, y = positions[:, :, None, None].unbind(1)
        dot = (torch.hypot(torch.arange(width) - x, torch.arange(height)[:, None] - y) <= radius) & (x >= 0)
        picture[dot] = (255 * torch.tensor(colorsys.hsv_to_rgb(number / keypoints.shape[1], 1, 1))).byte()
    return picture
