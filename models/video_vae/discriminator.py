"""Defines the discriminator of the GAN loss, which judges each patch of a clip as real or reconstructed."""

from pydantic import PositiveInt
from torch import Tensor, nn

from ds_train.models.common.ranges import Probability
from ds_train.registry import MODELS


@MODELS.register_module()
class PatchDiscriminator3D(nn.Module):
    """Maps clips (B, 3, T, H, W) to one logit per patch, (B, 1, T', H', W')."""

    checkpointable = True  # ZeRO-3 then gathers it whole when it is compiled, and so splits no graph.

    def __init__(self, width: PositiveInt = 64, depth: PositiveInt = 4, dropout: Probability = 0.3) -> None:
        super().__init__()
        widths = [width * min(2**level, 8) for level in range(depth + 1)]
        self.layers = nn.Sequential(nn.Conv3d(3, width, 3, stride=2, padding=1), nn.LeakyReLU(0.2))
        for level in range(1, depth + 1):
            stride = (1, 1, 1) if level == depth else (2, 2, 2) if level == 1 else (1, 2, 2)
            self.layers.append(nn.Conv3d(widths[level - 1], widths[level], 3, stride, padding=1, bias=False))
            self.layers.extend([nn.BatchNorm3d(widths[level]), nn.LeakyReLU(0.2), nn.Dropout(dropout)])
        self.layers.append(nn.Conv3d(widths[-1], 1, 3, padding=1))
        for layer in self.layers:
            if isinstance(layer, nn.Conv3d | nn.BatchNorm3d):
                nn.init.normal_(layer.weight, mean=float(isinstance(layer, nn.BatchNorm3d)), std=0.02)

    def forward(self, video: Tensor) -> Tensor:
        return self.layers(video)
