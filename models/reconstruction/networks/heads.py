"""What turns tokens into maps and poses, in fp32 under every precision."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ds_train.models.reconstruction.geometry import pose_of, rotation_from

SMOOTHING = 7


class WideLinear(nn.Linear):
    """Computes in fp32, also with half-precision weights."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.float(), self.weight.float(), self.bias.float())


def small_mlp(width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        WideLinear(width, width), nn.ReLU(), WideLinear(width, width), nn.ReLU(), WideLinear(width, outputs)
    )


class DenseHead(nn.Module):
    def __init__(self, width: int, channels: int, patch_size: int) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.proj = WideLinear(width, channels * patch_size**2)

    def forward(self, patches: Tensor) -> Tensor:
        """(B, N, rows, columns, width) to (B, N, H, W, channels)."""
        size = self.patch_size
        return rearrange(self.proj(patches), "b n r c (k y x) -> b n (r y) (c x) k", y=size, x=size)


class PointHead(DenseHead):
    def __init__(self, width: int, patch_size: int) -> None:
        super().__init__(width, 3, patch_size)

    def forward(self, patches: Tensor) -> Tensor:
        ray, log_depth = super().forward(patches).split([2, 1], dim=-1)
        return F.pad(ray, (0, 1), value=1.0) * log_depth.exp()


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.res_conv1, self.res_conv2, self.res_conv3 = (WideLinear(width, width) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.res_conv3(self.res_conv2(self.res_conv1(x).relu()).relu()).relu()


class CameraHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.res_conv = nn.Sequential(Residual(width), Residual(width))
        self.more_mlps = nn.Sequential(
            WideLinear(width, width), nn.ReLU(), WideLinear(width, width), nn.ReLU()
        )
        self.fc_t = WideLinear(width, 3)
        self.fc_rot = WideLinear(width, 9)

    def forward(self, patches: Tensor) -> Tensor:
        """(B, N, rows, columns, width) to (B, N, 4, 4)."""
        x = self.more_mlps(self.res_conv(patches).mean((2, 3)))
        return pose_of(rotation_from(self.fc_rot(x)), self.fc_t(x))


class SoftPeak(nn.Module):
    def __init__(self, keypoints: int) -> None:
        super().__init__()
        self.beta = nn.Parameter(torch.full((keypoints,), 25.0))

    def forward(self, maps: Tensor) -> Tensor:
        """Heat maps (B, N, H, W, K) to the expected column and row, (B, N, K, 2)."""
        planes = rearrange(maps, "b n h w k -> (b n) k h w")
        smooth = F.avg_pool2d(planes, SMOOTHING, stride=1, padding=SMOOTHING // 2)
        shares = (smooth.flatten(2) * self.beta.float()[:, None]).softmax(-1).view(planes.shape)
        across, down = shares.sum(2), shares.sum(3)
        place = [(each * torch.arange(each.shape[-1], device=maps.device)).sum(-1) for each in (across, down)]
        return torch.stack(place, dim=-1).unflatten(0, maps.shape[:2])
