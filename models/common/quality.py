"""Measures how well videos are reconstructed: PSNR, SSIM and flicker.

Each function takes two batches (B, C, T, H, W) in [0, 1], and returns one value for each clip.
"""

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor

SSIM_WINDOW = 11
"""The side, in pixels, of the window over which SSIM compares two frames."""


def psnr(video: Tensor, reconstruction: Tensor) -> Tensor:
    """Return the peak signal-to-noise ratio, averaged over frames. A perfect frame counts as 100 dB."""
    error = reduce((video - reconstruction).square(), "b c t h w -> b t", "mean")
    return -10 * error.clamp(min=1e-10).log10().mean(dim=1)


def ssim(video: Tensor, reconstruction: Tensor) -> Tensor:
    """Return the structural similarity, with a Gaussian window of sigma 1.5.

    It is averaged over the positions at which the whole window lies inside the frame, so frames need at
    least `SSIM_WINDOW` pixels each way. 0.01 and 0.03 are the paper's stabilising constants K1 and K2.
    """
    # The variances are small differences of large numbers: neither autocast nor TF32 may touch them.
    x, y = video.double(), reconstruction.double()
    offsets = torch.arange(SSIM_WINDOW, dtype=x.dtype, device=x.device) - SSIM_WINDOW // 2
    window = torch.softmax(-offsets.square() / (2 * 1.5**2), dim=0)  # A Gaussian that sums to 1.

    def blur(planes: Tensor) -> Tensor:
        planes = rearrange(planes, "b c t h w -> (b c t) 1 h w")
        return F.conv2d(F.conv2d(planes, window.view(1, 1, -1, 1)), window.view(1, 1, 1, -1))

    mean_x, mean_y = blur(x), blur(y)
    product, squares = mean_x * mean_y, mean_x.square() + mean_y.square()
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    contrast_structure = (2 * (blur(x * y) - product) + 0.03**2) / (blur(x * x + y * y) - squares + 0.03**2)
    return (luminance * contrast_structure).reshape(len(video), -1).mean(dim=1)


def flicker(video: Tensor, reconstruction: Tensor) -> Tensor:
    """Return the mean absolute error of the frame-to-frame change. Clips need at least two frames."""
    return reduce((reconstruction - video).diff(dim=2).abs(), "b c t h w -> b", "mean")
