"""Between frames as files hold them and the signal that the networks take."""

import torch
from torch import Tensor

PREVIEW_COLUMNS = 8


def to_model_input(frames: Tensor, channel_axis: int = 1) -> Tensor:
    """uint8 (B, T, H, W, C) to [-1, 1], by default as (B, C, T, H, W)."""
    return (frames / 127.5 - 1).movedim(-1, channel_axis)


def to_frames(signal: Tensor, channel_axis: int = 1) -> Tensor:
    """Grey comes back as RGB."""
    frames = ((signal.float().movedim(channel_axis, -1).clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8)
    return frames.expand(*frames.shape[:-1], 3)


def side_by_side(truth: Tensor, output: Tensor) -> dict[str, Tensor]:
    """Previews of two clips (T, H, W, 3): a video with the first on the left, a picture with it on top."""
    shown = torch.linspace(0, len(output) - 1, min(len(output), PREVIEW_COLUMNS)).round().long()
    rows = [torch.cat(list(frames[shown]), dim=1) for frames in (truth, output)]
    return {"video": torch.cat([truth, output], dim=2), "frames": torch.cat(rows, dim=0)}
