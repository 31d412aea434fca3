"""Between frames as files hold them and the signal that the networks take."""

import torch
from torch import Tensor


def to_signal(frames: Tensor) -> Tensor:
    """uint8 (B, T, H, W, 3) to (B, 3, T, H, W) in [-1, 1]."""
    return (frames / 127.5 - 1).movedim(-1, 1)


def to_frames(signal: Tensor) -> Tensor:
    return ((signal.movedim(1, -1).clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8)
