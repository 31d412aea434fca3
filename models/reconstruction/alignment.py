"""Computes masked means, and the scale factor that best aligns predicted points with the true ones."""

import torch
from torch import Tensor

SAMPLED_PIXELS = 4096
"""The scale is fitted on this many of a sample's valid pixels, evenly spaced."""


def masked_mean(values: Tensor, mask: Tensor, dim: tuple[int, ...] | None = None) -> Tensor:
    """Return the mean of `values` where `mask` is set. `mask` covers the leading axes of `values`.

    With an empty mask the result is 0, and is still part of the autograd graph.
    """
    mask = mask.view(*mask.shape, *[1] * (values.ndim - mask.ndim)).expand_as(values)
    return values.where(mask, 0).sum(dim) / mask.sum(dim).clamp(min=1)


def pixel_weights(depth: Tensor, valid: Tensor) -> Tensor:
    """Return 1 / depth (B, N, H, W), with each depth raised to at least a tenth of its view's mean."""
    return 1 / (depth.maximum(0.1 * masked_mean(depth, valid, (2, 3))[..., None, None]) + 1e-6)


@torch.no_grad()
def alignment_scale(predicted: Tensor, true: Tensor, valid: Tensor) -> Tensor:
    """Return each sample's factor on `predicted` that minimises the depth-weighted L1 error.

    Both point maps are (B, N, H, W, 3), and the result is (B,). A sample without valid pixels gets 1.
    """
    counts = valid.flatten(1).cumsum(1)  # The number of valid pixels up to each pixel.
    ranks = torch.arange(SAMPLED_PIXELS, device=valid.device) * counts[:, -1:] // SAMPLED_PIXELS
    picked = torch.searchsorted(counts, ranks, right=True).clamp(max=counts.shape[1] - 1).unsqueeze(-1)
    weights = pixel_weights(true[..., 2], valid).unsqueeze(-1)
    x, y, weights = (maps.flatten(1, 3).take_along_dim(picked, dim=1) for maps in (predicted, true, weights))

    # The factor s that minimises the sum of w * |s * x - y| is the median of y / x, weighted by w * |x|.
    ratios, order = (y * x.sign() / x.abs().clamp(min=1e-7)).flatten(1).sort()
    cumulative = (weights * x.abs()).flatten(1).gather(1, order).double().cumsum(1)
    median = (cumulative < cumulative[:, -1:] / 2).sum(1, keepdim=True)
    return ratios.gather(1, median).abs().where(counts[:, -1:] > 0, 1).flatten()
