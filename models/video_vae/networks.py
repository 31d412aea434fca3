"""Defines WF-VAE's encoder and decoder, on tensors (B, T, H, W, C).

The video is split into three levels of wavelet bands, each the transform of the previous level's low band.
The main path, or trunk, of the encoder starts from level 1, and that of the decoder ends there. Beside each
trunk runs what the paper calls the "energy flow": levels 2 and 3 enter the encoder at their own resolution,
and the decoder predicts them there and adds them to its output.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_train.models.video_vae.haar import HAAR_3D, Wavelet, haar_3d, inverse_haar_3d
from ds_train.models.video_vae.layers import (
    Attention,
    CausalConv,
    CausalUpsample,
    Chain,
    FrameConv,
    FrameUpsample,
    LayerOptions,
    Residual,
)
from ds_train.models.video_vae.stream import Stream

RGB = 3


def _middle(inputs: int, width: int, outputs: int, options: LayerOptions) -> Chain:
    """Build the layers at the lowest resolution: two residual blocks, with optional attention between."""
    first = Residual(inputs, width, options)
    attention = [Attention(width, options)] if options.attention else []
    return Chain(first, *attention, Residual(width, outputs, options))


class Encoder(nn.Module):
    """Maps a video to its posterior. `flow` is the number of channels in the energy flow."""

    def __init__(
        self, latent: int, width: int, blocks: int, flow: int, level2: Wavelet, options: LayerOptions
    ) -> None:
        super().__init__()
        self.level2 = level2
        wide, widest = 2 * width, 4 * width
        self.down1 = Chain(
            FrameConv(HAAR_3D.channels, width),
            *(Residual(width, width, options, FrameConv) for _ in range(blocks)),
            (CausalConv if level2 is HAAR_3D else FrameConv)(width, width, stride=2),
        )
        self.flow2 = FrameConv(level2.channels, flow)
        self.down2 = Chain(
            FrameConv(width + flow, wide),
            *(Residual(wide, wide, options) for _ in range(blocks)),
            CausalConv(wide, wide, stride=2),
        )
        self.flow3 = FrameConv(HAAR_3D.channels, flow)
        self.mid = _middle(wide + flow, widest, widest, options)
        self.norm_out = options.norm(widest)
        self.conv_out = CausalConv(widest, 2 * latent)

    def forward(self, video: Tensor, stream: Stream) -> tuple[Tensor, Tensor, Tensor]:
        """Return the posterior's mean and log variance as one tensor, and the bands of levels 2 and 3."""
        bands1 = haar_3d(video, stream)
        bands2 = self.level2.transform(bands1[..., :RGB], stream)
        bands3 = haar_3d(bands2[..., :RGB], stream)
        hidden = self.down1(bands1, stream)
        hidden = self.down2(torch.cat([hidden, self.flow2(bands2)], dim=-1), stream)
        hidden = self.mid(torch.cat([hidden, self.flow3(bands3)], dim=-1), stream)
        return self.conv_out(F.silu(self.norm_out(hidden)), stream).float(), bands2, bands3


class Decoder(nn.Module):
    """Maps a latent to a video. `flow` is the number of channels in the energy flow."""

    def __init__(
        self,
        latent: int,
        width: int,
        blocks: int,
        flow: int,
        flow_blocks: int,
        level2: Wavelet,
        options: LayerOptions,
    ) -> None:
        super().__init__()
        self.level2 = level2
        wide, widest = 2 * width, 4 * width
        self.trunk_and_flow = [widest, flow]

        def flow_head(wavelet: Wavelet) -> Chain:
            residuals = [Residual(flow, flow, options) for _ in range(flow_blocks)]
            return Chain(*residuals, FrameConv(flow, wavelet.channels))

        self.conv_in = CausalConv(latent, widest)
        self.mid = _middle(widest, widest, widest + flow, options)
        self.flow3 = flow_head(HAAR_3D)
        self.up2 = Chain(
            *(Residual(widest, widest, options) for _ in range(blocks)),
            CausalUpsample(widest, options),
            Residual(widest, widest + flow, options),
        )
        self.flow2 = flow_head(level2)
        self.up1 = Chain(
            *(Residual(wide if index else widest, wide, options) for index in range(blocks)),
            CausalUpsample(wide, options) if level2 is HAAR_3D else FrameUpsample(wide),
            Residual(wide, wide, options),
        )
        self.tail = Chain(Residual(wide, width, options), Residual(width, width, options))
        self.norm_out = options.norm(width)
        self.conv_out = FrameConv(width, HAAR_3D.channels)

    def forward(self, latent: Tensor, stream: Stream) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the video, the predicted bands of levels 2 and 3, and the last layer's input."""
        trunk, branch = self.mid(self.conv_in(latent, stream), stream).split(self.trunk_and_flow, dim=-1)
        bands3 = self.flow3(branch, stream).float()
        trunk, branch = self.up2(trunk, stream).split(self.trunk_and_flow, dim=-1)
        bands2 = _add_low_band(self.flow2(branch, stream), inverse_haar_3d(bands3, stream), stream, level=2)
        features = F.silu(self.norm_out(self.tail(self.up1(trunk, stream), stream)))
        bands1 = _add_low_band(self.conv_out(features), self.level2.inverse(bands2, stream), stream, level=1)
        return inverse_haar_3d(bands1, stream), bands2, bands3, features


def _add_low_band(bands: Tensor, low: Tensor, stream: Stream, level: int) -> Tensor:
    """Add `low`, which the next coarser level gave, to the low band of this level's `bands`."""
    low = stream.delay(level, low, count=bands.shape[1])  # In chunks, the upsampled trunk lags behind.
    return bands + F.pad(low, (0, bands.shape[-1] - RGB))
