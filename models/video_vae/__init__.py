"""WF-VAE (Li et al., arXiv 2411.17459): a causal wavelet video VAE with an adversarial loss."""

from ds_train.models.common.perceptual import LPIPS
from ds_train.models.video_vae import original  # noqa: F401 (registers the format)
from ds_train.models.video_vae.discriminator import PatchDiscriminator3D
from ds_train.models.video_vae.task import VideoVAE
from ds_train.models.video_vae.wfvae import WFVAE

__all__ = ["LPIPS", "WFVAE", "PatchDiscriminator3D", "VideoVAE"]
