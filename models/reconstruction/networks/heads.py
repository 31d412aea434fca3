"""Defines the heads that turn tokens into per-pixel maps and poses. They always compute in fp32."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ds_train.models.reconstruction.geometry import make_pose, nearest_rotation

SMOOTHING = 7
"""The side, in pixels, of the box filter that smooths a heat map before its peak is found."""


class Fp32Linear(nn.Linear):
    """A linear layer that computes in fp32, even under autocast or with half-precision weights."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.float(), self.weight.float(), self.bias.float())


def _hidden_layers(width: int) -> nn.Sequential:
    return nn.Sequential(Fp32Linear(width, width), nn.ReLU(), Fp32Linear(width, width), nn.ReLU())


def small_mlp(width: int, outputs: int) -> nn.Sequential:
    return _hidden_layers(width).append(Fp32Linear(width, outputs))


class DenseHead(nn.Module):
    """Projects each patch's token to `channels` values for each of the patch's pixels."""

    def __init__(self, width: int, channels: int, patch_size: int) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.proj = Fp32Linear(width, channels * patch_size**2)

    def forward(self, patches: Tensor) -> Tensor:
        """Map (B, N, rows, columns, width) to (B, N, H, W, channels)."""
        size = self.patch_size
        return rearrange(self.proj(patches), "b n r c (k y x) -> b n (r y) (c x) k", y=size, x=size)


class PointHead(DenseHead):
    """Predicts each pixel's 3D point in its camera's coordinates, from x / z, y / z and log z."""

    def __init__(self, width: int, patch_size: int) -> None:
        super().__init__(width, 3, patch_size)

    def forward(self, patches: Tensor) -> Tensor:
        ray, log_depth = super().forward(patches).split([2, 1], dim=-1)
        return F.pad(ray, (0, 1), value=1.0) * log_depth.exp()


class Residual(nn.Module):
    """Three linear layers with ReLUs and a skip connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.res_conv1, self.res_conv2, self.res_conv3 = (Fp32Linear(width, width) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.res_conv3(self.res_conv2(self.res_conv1(x).relu()).relu()).relu()


class CameraHead(nn.Module):
    """Predicts each view's pose from the mean over its patches."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.res_conv = nn.Sequential(Residual(width), Residual(width))
        self.more_mlps = _hidden_layers(width)
        self.fc_t = Fp32Linear(width, 3)
        self.fc_rot = Fp32Linear(width, 9)

    def forward(self, patches: Tensor) -> Tensor:
        """Map (B, N, rows, columns, width) to poses (B, N, 4, 4)."""
        x = self.more_mlps(self.res_conv(patches).mean((2, 3)))
        return make_pose(nearest_rotation(self.fc_rot(x)), self.fc_t(x))


class SoftArgmax(nn.Module):
    """Finds the peak of each heat map differentiably, with a softmax of learnt sharpness `beta`."""

    def __init__(self, keypoints: int) -> None:
        super().__init__()
        self.beta = nn.Parameter(torch.full((keypoints,), 25.0))

    def forward(self, maps: Tensor) -> Tensor:
        """Map heat maps (B, N, H, W, K) to the expected column and row, (B, N, K, 2)."""
        planes = rearrange(maps, "b n h w k -> (b n) k h w")
        smooth = F.avg_pool2d(planes, SMOOTHING, stride=1, padding=SMOOTHING // 2)
        softmax = (smooth.flatten(2) * self.beta.float()[:, None]).softmax(-1).view(planes.shape)
        marginals = softmax.sum(2), softmax.sum(3)  # These are over the columns, and over the rows.
        position = [(mass * torch.arange(mass.shape[-1], device=maps.device)).sum(-1) for mass in marginals]
        return torch.stack(position, dim=-1).unflatten(0, maps.shape[:2])
