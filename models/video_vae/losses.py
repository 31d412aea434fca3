"""The loss terms. All but the adversarial ones are sums over a clip, so tens of thousands are normal."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_train.models.video_vae.wfvae import Posterior, Reconstruction

HEADROOM = 16


def kl_divergence(posterior: Posterior) -> Tensor:
    mean, logvar = posterior
    return 0.5 * (mean.square() + logvar.exp() - 1 - logvar).sum() / len(mean)


def wavelet_error(output: Reconstruction) -> Tensor:
    pairs = zip(output.bands, output.predicted_bands, strict=True)
    return torch.stack([(true - predicted).abs().sum() for true, predicted in pairs]).sum() / len(
        output.video
    )


def discriminator_loss(real: Tensor, fake: Tensor, kind: Literal["hinge", "softplus"]) -> Tensor:
    if kind == "hinge":
        return 0.5 * (F.relu(1 - real).mean() + F.relu(1 + fake).mean())
    return 0.5 * (F.softplus(-real).mean() + F.softplus(fake).mean())


def gradient_of_mean(loss: Tensor, video: Tensor, count: int) -> Tensor:
    """The gradient at `video` of a loss that is a mean over `count` things.

    On its way through an fp16 network it would round to zero. The engine's loss scale is no help: the
    summed terms drive that below 1. So each of the `count` things sends back a gradient of `HEADROOM`.
    """
    with torch.autocast(video.device.type, enabled=False):
        return torch.autograd.grad(loss * (count * HEADROOM), video)[0] / (count * HEADROOM)


def with_gradient(value: Tensor, video: Tensor, gradient: Tensor) -> Tensor:
    """A scalar that equals `value`, and whose gradient at `video` is `gradient`."""
    return value.detach() + ((video - video.detach()) * gradient).sum()
