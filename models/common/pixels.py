"""Converts between uint8 video frames and the floats in [-1, 1] that networks take, and builds previews."""

import torch
from torch import Tensor

PREVIEW_COLUMNS = 8
"""A preview picture shows at most this many frames."""


def to_model_input(frames: Tensor, channel_axis: int = 1) -> Tensor:
    """Convert uint8 frames (B, T, H, W, C) to floats in [-1, 1], by default shaped (B, C, T, H, W)."""
    return (frames / 127.5 - 1).movedim(-1, channel_axis)


def to_frames(signal: Tensor, channel_axis: int = 1) -> Tensor:
    """Convert floats in [-1, 1] to uint8 frames with their channels last. Grey is expanded to RGB."""
    frames = ((signal.float().movedim(channel_axis, -1).clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8)
    return frames.expand(*frames.shape[:-1], 3)


def side_by_side(truth: Tensor, output: Tensor) -> dict[str, Tensor]:
    """Return two previews that compare clips (T, H, W, 3).

    "video" has `truth` on the left and `output` on the right. "frames" is one picture of evenly spaced
    frames, with `truth` in the top row.
    """
    indices = torch.linspace(0, len(output) - 1, min(len(output), PREVIEW_COLUMNS)).round().long()
    rows = [torch.cat(list(frames[indices]), dim=1) for frames in (truth, output)]
    return {"video": torch.cat([truth, output], dim=2), "frames": torch.cat(rows, dim=0)}
