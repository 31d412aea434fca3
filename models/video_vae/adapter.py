"""Lets the task and `predict` use one of diffusers' autoencoders as they use WF-VAE."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ds_train.errors import UserError
from ds_train.models.common.sizes import check_sides, nearest
from ds_train.models.video_vae.diffusers_chunks import Half
from ds_train.models.video_vae.wfvae import Posterior, Reconstruction, drawn_from


class Adapter:
    def __init__(self, vae: Any) -> None:
        self.vae, self.name, config = vae, type(vae).__name__, vae.config
        self.latent_dim: int = config.get("latent_channels") or config.z_dim
        self.spatial_compression, self.temporal_compression, self.frame_step = _factors(vae)

    def __call__(self, video: Tensor) -> Reconstruction:
        posterior = self.encode(video)
        latent = drawn_from(posterior) if self.vae.training else posterior.mean
        return Reconstruction(self.decode(latent), posterior, latent, (), (), torch.empty(0))

    def encode(self, video: Tensor, chunk_frames: int | None = None) -> Posterior:
        found = self.vae.encode(video).latent_dist
        return Posterior(found.mean.float(), found.logvar.float())

    def decode(self, latent: Tensor, chunk_frames: int | None = None) -> Tensor:
        """Newer LTX decoders also take the latent's level of noise, which is 0 here."""
        conditioned = self.vae.config.get("timestep_conditioning")
        return self.vae.decode(
            latent, *([latent.new_zeros(len(latent))] if conditioned else [])
        ).sample.float()

    def encode_video(self, chunks: Iterable[Tensor], frames: int) -> Iterator[Tensor]:
        """Yield the posterior's mean for one video of any length, whose chunks hold `frames` in all."""
        return Half(self.vae, True, lambda clip: self.encode(clip).mean).in_chunks(chunks, frames)

    def decode_video(self, chunks: Iterable[Tensor], frames: int) -> Iterator[Tensor]:
        """Decode one latent of any length, whose chunks hold `frames` latent frames in all."""
        return Half(self.vae, False, self.decode).in_chunks(chunks, frames)

    def last_layer_gradient(self, features: Tensor, video_gradient: Tensor) -> Tensor:
        """Their last layers run in chunks, on cached frames or before a clamp, so the video stands in."""
        return video_gradient

    def check_size(self, frames: int, height: int, width: int) -> None:
        if frames < 1 or (frames - 1) % self.frame_step:
            raise UserError(
                f"{self.name} takes clips of 1 + {self.frame_step}k frames, and got {frames}. "
                f"Use {nearest(frames, self.frame_step, offset=1)}."
            )
        check_sides(self.name, height, width, self.spatial_compression)

    def check_chunk_frames(self, frames: int) -> None:
        raise UserError(
            f"chunk_frames is for WFVAE, and {self.name} has its own way of chunking. Set it to None."
        )


def _factors(vae: Any) -> tuple[int, int, int]:
    """Its compression in space and in time, and the k of the 1 + k frames that come back whole."""
    config = vae.config
    if type(vae).__name__ == "AutoencoderKLWan":  # It encodes four frames at a time.
        time = 2 ** sum(config.temperal_downsample)
        return 2 ** (len(config.dim_mult) - 1) * (config.patch_size or 1), time, max(4, time)
    if type(vae).__name__ == "AutoencoderKLCogVideoX":
        # It decodes latent frames in pairs. The first gives a single frame only if it is left over.
        time = int(config.temporal_compression_ratio)
        return 2 ** (len(config.block_out_channels) - 1), time, 2 * time
    return vae.spatial_compression_ratio, vae.temporal_compression_ratio, vae.temporal_compression_ratio
