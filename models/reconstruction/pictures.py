"""Depth, masks and keypoints as uint8 pictures (N, H, W, 3)."""

import colorsys
from collections.abc import Mapping, Sequence

import torch
from einops import rearrange
from torch import Tensor

_NEAR_TO_FAR = ((255, 240, 160), (245, 130, 40), (180, 50, 120), (40, 30, 130))
_PART_COLOURS = {"robot": (60, 140, 255), "object": (255, 120, 30), "table": (70, 190, 90)}


def sheet(columns: Sequence[Tensor]) -> Tensor:
    """One picture, with a row for each view."""
    return rearrange([each.cpu() for each in columns], "column n h w c -> (n h) (column w) c")


def depth_picture(depth: Tensor, shown: Tensor, among: Tensor) -> Tensor:
    """Light is near, and black is not shown. The colours span most of the values `among`."""
    ordered = among[among.isfinite()].sort().values.cpu()
    near, far = ordered[[len(ordered) // 50, -1 - len(ordered) // 50]] if len(ordered) else (0, 1)
    place = ((depth.cpu() - near) / (far - near + 1e-9)).nan_to_num().clamp(0, 1) * (len(_NEAR_TO_FAR) - 1)
    shares = (1 - (place.unsqueeze(-1) - torch.arange(len(_NEAR_TO_FAR))).abs()).clamp(min=0)
    colours = (shares.unsqueeze(-1) * torch.tensor(_NEAR_TO_FAR)).sum(-2)
    return (colours * shown.cpu().unsqueeze(-1)).round().byte()


def mask_picture(images: Tensor, masks: Mapping[str, Tensor]) -> Tensor:
    picture = dimmed = images.cpu() // 3
    for part, mask in masks.items():
        tinted = dimmed + (torch.tensor(_PART_COLOURS[part]) * 2 // 3).byte()
        picture = torch.where(mask.cpu().unsqueeze(-1), tinted, picture)
    return picture


def keypoint_picture(images: Tensor, keypoints: Tensor) -> Tensor:
    """A dot in its own colour for each of (N, K, 2). One at -1 is out of the picture."""
    picture, (height, width) = images.cpu().clone(), images.shape[1:3]
    radius = max(1.2, min(height, width) / 90)
    for number, places in enumerate(keypoints.cpu().unbind(1)):
        x, y = places[:, :, None, None].unbind(1)
        dot = (torch.hypot(torch.arange(width) - x, torch.arange(height)[:, None] - y) <= radius) & (x >= 0)
        picture[dot] = (255 * torch.tensor(colorsys.hsv_to_rgb(number / keypoints.shape[1], 1, 1))).byte()
    return picture
