"""Computes the video VAE's losses as they are usually written, as a baseline for the benchmarks."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_train.models.common.scoring import frame_distances
from ds_train.models.video_vae import VideoVAE, losses

_WIDTHS = "base_channels", "encoder_energy_flow_hidden_size", "decoder_energy_flow_hidden_size"
SMALL_VAE = [*(f"task.model.{name}=32" for name in _WIDTHS), "task.lpips_metric=None"]
"""Overrides that make `video_vae/wfvae_l` small enough to time on a CPU."""


def usual_loss(task: VideoVAE, net: str, video: Tensor, trained: nn.Module | None = None) -> Tensor:
    """Return the loss of the generator or the discriminator. `trained` is DDP's wrapper of `net`.

    The generator's adaptive GAN weight takes two extra backward passes.
    """
    nets = task.nets | {net: trained or task.nets[net]}
    generator, critic = nets["generator"], nets["discriminator"]
    if net == "discriminator":
        with torch.no_grad():
            fake = generator(video).video
        return (F.relu(1 - critic(video)).mean() + F.relu(1 + critic(fake)).mean()) / 2
    output = generator(video)
    error = (output.video - video).abs().mean()
    if "perceptual" in task.helpers:
        error = error + frame_distances(task.helpers["perceptual"], video, output.video).mean()
    terms = error * video[0, :, 0].numel(), -critic(output.video).mean()
    last = task.model.decoder.conv_out.weight
    norms = [torch.autograd.grad(term, last, retain_graph=True)[0].norm() for term in terms]
    others = task.kl_weight * losses.kl_divergence(output.posterior)
    others = others + task.wavelet_weight * losses.wavelet_error(output)
    return terms[0] + task.disc_weight * norms[0] / (norms[1] + 1e-6) * terms[1] + others


def random_lpips(folder: Path) -> str:
    """Write a random VGG for LPIPS, and return the config override that uses it.

    This avoids a download, and the weights do not affect the time.
    """
    import torchvision

    features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"]).state_dict()
    torch.save({f"features.{key}": value for key, value in features.items()}, folder / "vgg.pth")
    return f"task.perceptual.weights={folder / 'vgg.pth'}"
