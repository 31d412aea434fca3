"""Defines WF-VAE, a causal video autoencoder that works on wavelet coefficients.

Videos are (B, 3, 1 + 4k, H, W) in [-1, 1], and latents are (B, Z, 1 + k, H/8, W/8). With
`temporal_compression=8`, read 8k for 4k.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import torch
from einops import rearrange
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from ds_train.errors import UserError
from ds_train.models.common.ranges import Probability
from ds_train.models.common.sizes import check_sides, nearest_valid_sizes
from ds_train.models.video_vae.haar import HAAR_2D, HAAR_3D, haar_3d
from ds_train.models.video_vae.layers import NORM_GROUPS, LayerOptions
from ds_train.models.video_vae.networks import Decoder, Encoder
from ds_train.models.video_vae.stream import WHOLE_VIDEO, Stream, with_streams
from ds_train.registry import MODELS

SPATIAL_COMPRESSION = 8


class Posterior(NamedTuple):
    """The diagonal Gaussian over latents that the encoder predicts for a clip."""

    mean: Tensor
    logvar: Tensor


def sample_posterior(posterior: Posterior, noise: Tensor | None = None) -> Tensor:
    """Sample a latent with the reparameterisation trick. `noise` is standard normal, and drawn if None."""
    noise = torch.randn(posterior.mean.shape, device=posterior.mean.device) if noise is None else noise
    return posterior.mean + (posterior.logvar / 2).exp() * noise


class Reconstruction(NamedTuple):
    """The decoded video of one forward pass, with the intermediate values that the loss needs."""

    video: Tensor
    posterior: Posterior
    latent: Tensor
    bands: tuple[Tensor, ...]
    """The input's wavelet coefficients of levels 2 and 3, channels last."""
    predicted_bands: tuple[Tensor, ...]
    """The decoder's predictions of `bands`."""
    features: Tensor
    """The last layer's input, detached, for `last_layer_gradient`."""


@MODELS.register_module()
class WFVAE(nn.Module):
    """The autoencoder. Its arguments and defaults are those of the original project's config.json.

    `scale` and `shift` are for models that consume the latents, as (z - shift) * scale. This model only
    stores them.
    """

    def __init__(
        self,
        latent_dim: PositiveInt = 8,
        base_channels: PositiveInt = 128,
        encoder_num_resblocks: PositiveInt = 2,
        decoder_num_resblocks: PositiveInt = 2,
        encoder_energy_flow_hidden_size: PositiveInt = 64,
        decoder_energy_flow_hidden_size: PositiveInt = 128,
        connect_res_layer_num: NonNegativeInt = 1,
        norm_type: Literal["layernorm", "groupnorm"] = "groupnorm",
        t_interpolation: Literal["nearest", "trilinear"] = "nearest",
        use_attention: bool = True,
        dropout: Probability = 0.0,
        temporal_compression: Literal[4, 8] = 4,
        scale: list[float] | None = None,
        shift: list[float] | None = None,
    ) -> None:
        super().__init__()
        flows = encoder_energy_flow_hidden_size, decoder_energy_flow_hidden_size
        if norm_type == "groupnorm" and any(width % NORM_GROUPS for width in (base_channels, *flows)):
            raise UserError(
                f"norm_type='groupnorm' needs base_channels and both energy flow sizes to be multiples of "
                f"{NORM_GROUPS}. Change them, or use norm_type='layernorm'."
            )
        if any(values is not None and len(values) != latent_dim for values in (scale, shift)):
            raise UserError(f"scale and shift need one value for each of the {latent_dim} latent channels.")
        self.latent_dim, self.temporal_compression = latent_dim, temporal_compression
        self.can_chunk = norm_type == "layernorm"  # Group norm takes its statistics over the whole clip.
        self.scale, self.shift = scale, shift
        options = LayerOptions(
            norm_type, dropout, use_attention, linear_in_time=t_interpolation == "trilinear"
        )
        level2 = HAAR_3D if temporal_compression == 8 else HAAR_2D
        self.encoder = Encoder(latent_dim, base_channels, encoder_num_resblocks, flows[0], level2, options)
        self.decoder = Decoder(
            latent_dim, base_channels, decoder_num_resblocks, flows[1], connect_res_layer_num, level2, options
        )

    def forward(self, video: Tensor, noise: Tensor | None = None) -> Reconstruction:
        """Encode and decode a clip.

        The latent is sampled in training mode or if `noise` is given, and is the posterior's mean otherwise.
        """
        posterior, bands = self._encode(video, WHOLE_VIDEO)
        latent = sample_posterior(posterior, noise) if self.training or noise is not None else posterior.mean
        output, *predicted, features = self.decoder(latent.movedim(1, -1), WHOLE_VIDEO)
        output = output.movedim(-1, 1)
        return Reconstruction(output, posterior, latent, bands, tuple(predicted), features.detach())

    def encode(self, video: Tensor, chunk_frames: int | None = None) -> Posterior:
        """Return a clip's posterior. With `chunk_frames`, compute the same that many frames at a time."""
        self.check_size(*video.shape[2:])
        if chunk_frames is None:
            return self._encode(video, WHOLE_VIDEO)[0]
        self.check_chunk_frames(chunk_frames)
        means, logvars = zip(*self.encode_chunks(_split(video, chunk_frames)), strict=True)
        return Posterior(torch.cat(means, dim=2), torch.cat(logvars, dim=2))

    def decode(self, latent: Tensor, chunk_frames: int | None = None) -> Tensor:
        """Decode a latent. With `chunk_frames`, compute the same about that many video frames at a time."""
        if chunk_frames is None:
            return self._decode(latent, WHOLE_VIDEO)
        self.check_chunk_frames(chunk_frames)
        chunks = _split(latent, chunk_frames // self.temporal_compression)
        return torch.cat(list(self.decode_chunks(chunks)), dim=2)

    def encode_chunks(self, chunks: Iterable[Tensor]) -> Iterator[Posterior]:
        """Encode one video of any length: a first chunk of 1 + 4k frames, then chunks of 4k."""
        self.check_chunk_frames(self.temporal_compression)
        return (self._encode(chunk, stream)[0] for chunk, stream in with_streams(chunks))

    def decode_chunks(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """Decode one latent of any length. A chunk's last frames may come out with the next chunk."""
        self.check_chunk_frames(self.temporal_compression)
        return (self._decode(chunk, stream) for chunk, stream in with_streams(chunks))

    def _encode(self, video: Tensor, stream: Stream) -> tuple[Posterior, tuple[Tensor, ...]]:
        self.check_size(video.shape[2] + (not stream.first), *video.shape[3:])
        moments, *bands = self.encoder(video.movedim(1, -1), stream)
        mean, logvar = moments.movedim(-1, 1).chunk(2, dim=1)
        # The bounds keep the exponential of the log variance finite.
        return Posterior(mean, logvar.clamp(-30, 20)), tuple(bands)

    def _decode(self, latent: Tensor, stream: Stream) -> Tensor:
        return self.decoder(latent.movedim(1, -1), stream)[0].movedim(-1, 1)

    def last_layer_gradient(self, features: Tensor, video_gradient: Tensor) -> Tensor:
        """Turn a gradient at the output video into the gradient of the decoder's last convolution weight.

        `features` is that convolution's input. This needs neither the weight, which ZeRO-3 may not have
        gathered, nor a backward pass through the real layer, which DeepSpeed would mistake for the training
        pass.
        """
        # The forward transform is the inverse's transpose, with zeros for the frame that the inverse drops.
        frames = video_gradient.movedim(1, -1)
        bands = haar_3d(torch.cat([torch.zeros_like(frames[:, :1]), frames], dim=1), Stream(first=False))
        inputs, outputs = (rearrange(clip.float(), "b t h w c -> (b t) c h w") for clip in (features, bands))
        with torch.autocast(features.device.type, enabled=False):
            return conv2d_weight(inputs, (outputs.shape[1], inputs.shape[1], 3, 3), outputs, padding=1)

    def check_size(self, frames: int, height: int, width: int) -> None:
        check_clip_size("WFVAE", frames, height, width, self.temporal_compression, SPATIAL_COMPRESSION)

    def check_chunk_frames(self, frames: int) -> None:
        """Raise `UserError` unless the model can run in chunks of this many frames."""
        if not self.can_chunk:
            raise UserError("chunks need norm_type='layernorm': group norm spans the whole clip.")
        if frames < 1 or frames % self.temporal_compression:
            raise UserError(
                f"chunk_frames={frames} is not a multiple of {self.temporal_compression}. "
                f"Use {nearest_valid_sizes(frames, self.temporal_compression)}."
            )


def check_clip_size(model: str, frames: int, height: int, width: int, frame_step: int, multiple: int) -> None:
    """Raise `UserError` unless a clip has 1 + k * `frame_step` frames, and `multiple` divides its sides."""
    if frames < 1 or (frames - 1) % frame_step:
        raise UserError(
            f"{model} takes clips of 1 + {frame_step}k frames, and got {frames}. "
            f"Use {nearest_valid_sizes(frames, frame_step, offset=1)}."
        )
    check_sides(model, height, width, multiple)


def _split(clip: Tensor, frames: int) -> tuple[Tensor, ...]:
    """Split a clip into chunks of this many frames, with one more in the first chunk."""
    return clip.tensor_split(list(range(1 + frames, clip.shape[2], frames)), dim=2)
