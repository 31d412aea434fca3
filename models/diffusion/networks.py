"""Defines RVD's networks: a recurrent encoder of past frames, a next-frame predictor and a denoising U-Net.

Only the gated recurrent units (GRUs) run frame by frame. All other layers take a clip's frames as one batch.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ds_train.models.diffusion.layers import ConvGRU, ConvNormAct, LinearAttention, Residual


def downsample(width: int) -> nn.Module:
    return nn.Conv2d(width, width, 3, stride=2, padding=1)


def upsample(width: int) -> nn.Module:
    return nn.ConvTranspose2d(width, width, 4, stride=2, padding=1)


class RecurrentEncoder(nn.Module):
    """Summarises the frames so far, with a convolutional GRU at each resolution."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(itertools.starmap(Residual, itertools.pairwise([channels, *widths])))
        self.grus = nn.ModuleList(map(ConvGRU, widths))
        self.downs = nn.ModuleList(map(downsample, widths[:-1]))

    def forward(self, clip: Tensor, earlier: list[Tensor] | None = None) -> list[Tensor]:
        """Return each level's states (B, T, c, h, w), one after each frame.

        To continue a clip, pass the result for its previous frames as `earlier`.
        """
        x, levels = clip.flatten(0, 1), []
        for level, (block, gru) in enumerate(zip(self.blocks, self.grus, strict=True)):
            x = block(self.downs[level - 1](x) if level else x)
            levels.append(gru(x.unflatten(0, clip.shape[:2]), earlier[level][:, -1] if earlier else None))
            x = levels[-1].flatten(0, 1)
        return levels


class Predictor(nn.Module):
    """Predicts the next frame deterministically, from the states that its own `memory` has computed."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.memory = RecurrentEncoder(channels, widths)
        width_pairs = list(itertools.pairwise(reversed(widths)))
        self.blocks = nn.ModuleList(
            Residual(inputs * (2 if number else 1), outputs)
            for number, (inputs, outputs) in enumerate(width_pairs)
        )
        self.ups = nn.ModuleList(upsample(outputs) for _, outputs in width_pairs)
        self.out = nn.Conv2d(widths[0], channels, 3, padding=1)

    def forward(self, states: list[Tensor]) -> Tensor:
        x = states[-1]
        for number, (block, upsampler) in enumerate(zip(self.blocks, self.ups, strict=True)):
            x = upsampler(block(torch.cat([x, states[-1 - number]], dim=1) if number else x))
        return self.out(x).float().clamp(-1, 1)


class StepEmbedding(nn.Module):
    """Embeds the diffusion step with sinusoids and a small MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.half_width = width // 2
        self.layers = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, steps: Tensor, dtype: torch.dtype) -> Tensor:
        numbers = torch.arange(self.half_width, device=steps.device)
        angles = steps[:, None] * (numbers * -(math.log(10000) / (self.half_width - 1))).exp()
        return self.layers(torch.cat([angles.sin(), angles.cos()], dim=1).to(dtype))


class Stage(nn.Module):
    """One level of the U-Net: two residual blocks and attention. The context joins between the blocks."""

    def __init__(self, inputs: int, width: int, context_width: int, step_width: int) -> None:
        super().__init__()
        self.first = Residual(inputs, width, step_width)
        self.second = Residual(width + context_width, width, step_width)
        self.attention = LinearAttention(width)

    def forward(self, x: Tensor, embedding: Tensor, context: Tensor | None = None) -> Tensor:
        x = self.first(x, embedding)
        x = x if context is None else torch.cat([x, context], dim=1)
        return self.attention(self.second(x, embedding))


class UNet(nn.Module):
    """The denoiser. Each level on the way down is conditioned on that level's summary of past frames."""

    def __init__(self, channels: int, widths: Sequence[int], context_widths: Sequence[int]) -> None:
        super().__init__()
        base, deepest, width_pairs = widths[0], widths[-1], list(itertools.pairwise(reversed(widths)))
        self.embedding = StepEmbedding(base)
        self.falling = nn.ModuleList(
            Stage(*sizes, base)
            for sizes in zip([channels, *widths[:-1]], widths, context_widths, strict=True)
        )
        self.downs = nn.ModuleList(map(downsample, widths[:-1]))
        self.middle_first, self.middle_attention = Residual(deepest, deepest, base), LinearAttention(deepest)
        self.middle_second = Residual(deepest, deepest, base)
        self.rising = nn.ModuleList(Stage(2 * inputs, outputs, 0, base) for inputs, outputs in width_pairs)
        self.ups = nn.ModuleList(upsample(outputs) for _, outputs in width_pairs)
        self.head = nn.Sequential(ConvNormAct(base, base), nn.Conv2d(base, channels, 1))

    def forward(self, x: Tensor, steps: Tensor, context: list[Tensor]) -> Tensor:
        embedding, skips = self.embedding(steps, x.dtype), []
        for level, stage in enumerate(self.falling):
            skips.append(x := stage(self.downs[level - 1](x) if level else x, embedding, context[level]))
        x = self.middle_second(self.middle_attention(self.middle_first(x, embedding)), embedding)
        for stage, upsampler in zip(self.rising, self.ups, strict=True):
            x = upsampler(stage(torch.cat([x, skips.pop()], dim=1), embedding))
        return self.head(x).float()
