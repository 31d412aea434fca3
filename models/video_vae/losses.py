"""Computes the terms of the VAE's loss, and helps the task to pass their gradients on by hand.

The Kullback-Leibler (KL) and wavelet terms are sums over a clip, so tens of thousands are normal values.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_train.models.video_vae.wfvae import Posterior, Reconstruction

GRADIENT_SCALE = 16
"""The size to which `gradient_of_mean` scales each item's gradient on its way through a network."""


def kl_divergence(posterior: Posterior) -> Tensor:
    """Return the KL divergence from a standard normal, summed over each clip and averaged over the batch."""
    mean, logvar = posterior
    return 0.5 * (mean.square() + logvar.exp() - 1 - logvar).sum() / len(mean)


def wavelet_error(output: Reconstruction) -> Tensor:
    """Return the L1 error of the predicted wavelet bands, as the mean of each clip's sum."""
    pairs = zip(output.bands, output.predicted_bands, strict=True)
    errors = [(true - predicted).abs().sum() for true, predicted in pairs]
    return torch.stack(errors).sum() / len(output.video)


def discriminator_loss(real: Tensor, fake: Tensor, kind: Literal["hinge", "softplus"]) -> Tensor:
    """Return the discriminator's loss, from its logits for real and for reconstructed clips."""
    if kind == "hinge":
        return 0.5 * (F.relu(1 - real).mean() + F.relu(1 + fake).mean())
    return 0.5 * (F.softplus(-real).mean() + F.softplus(fake).mean())


def gradient_of_mean(loss: Tensor, video: Tensor, count: int) -> Tensor:
    """Return the gradient, with respect to `video`, of a loss that is a mean over `count` items.

    So small a gradient would round to zero on its way through an fp16 network. The engine's loss scale is no
    help, since the summed terms drive that below 1. So the loss is scaled up until each item's gradient is
    `GRADIENT_SCALE`, and the result is scaled down again.
    """
    with torch.autocast(video.device.type, enabled=False):
        return torch.autograd.grad(loss * (count * GRADIENT_SCALE), video)[0] / (count * GRADIENT_SCALE)


def with_gradient(value: Tensor, video: Tensor, gradient: Tensor) -> Tensor:
    """Return a scalar that equals `value`, and whose gradient with respect to `video` is `gradient`."""
    return value.detach() + ((video - video.detach()) * gradient).sum()
