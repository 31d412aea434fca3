"""Means over chosen pixels, and the scale that lays predicted points over the true ones."""

import torch
from torch import Tensor

PICKED = 4096


def masked_mean(values: Tensor, mask: Tensor, dim: tuple[int, ...] | None = None) -> Tensor:
    """`mask` has the first axes of `values`. The mean of nothing is 0, and stays in the graph."""
    mask = mask.view(*mask.shape, *[1] * (values.ndim - mask.ndim)).expand_as(values)
    return values.where(mask, 0).sum(dim) / mask.sum(dim).clamp(min=1)


def pixel_weights(depth: Tensor, valid: Tensor) -> Tensor:
    """1 / depth for (B, N, H, W), with no pixel counted as nearer than a tenth of its view's mean."""
    return 1 / (depth.maximum(0.1 * masked_mean(depth, valid, (2, 3))[..., None, None]) + 1e-6)


@torch.no_grad()
def alignment_scale(predicted: Tensor, true: Tensor, valid: Tensor) -> Tensor:
    """(B,): the factor with the least weighted absolute error, on evenly picked pixels. 1 without any."""
    counts = valid.flatten(1).cumsum(1)
    wanted = torch.arange(PICKED, device=valid.device) * counts[:, -1:] // PICKED
    picked = torch.searchsorted(counts, wanted, right=True).clamp(max=counts.shape[1] - 1).unsqueeze(-1)
    weights = pixel_weights(true[..., 2], valid).unsqueeze(-1)
    x, y, weights = (each.flatten(1, 3).take_along_dim(picked, dim=1) for each in (predicted, true, weights))

    ratios, order = (y * x.sign() / x.abs().clamp(min=1e-7)).flatten(1).sort()
    running = (weights * x.abs()).flatten(1).gather(1, order).double().cumsum(1)
    median = (running < running[:, -1:] / 2).sum(1, keepdim=True)
    return ratios.gather(1, median).abs().where(counts[:, -1:] > 0, 1).flatten()
