"""Defines RVD, the residual video diffusion model. Clips are (B, T, C, H, W) in [-1, 1]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ds_train.errors import UserError
from ds_train.models.common.sizes import check_sides, nearest_valid_sizes
from ds_train.models.diffusion.layers import NORM_GROUPS
from ds_train.models.diffusion.networks import Predictor, RecurrentEncoder, UNet
from ds_train.models.diffusion.noise_schedule import NoiseSchedule, Sampler
from ds_train.registry import MODELS

FIRST_TARGET = 2
"""The index of the first frame that training predicts. The frames before it are only context."""
RESIDUAL_RANGE = 2
"""The largest possible difference between two pictures in [-1, 1]."""

Multipliers = Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=12)]


@dataclass(frozen=True)
class Denoised:
    """The result of a training pass. Each tensor is (B, T - 2, C, H, W), from the third frame on."""

    output: Tensor
    """The U-Net's output."""
    target: Tensor
    """What the U-Net should output: the noise, or with `pred_mode="pred_true"` the residual."""
    guess: Tensor
    """The predictor's frames, or zeros without a predictor."""
    noisy: Tensor
    """The U-Net's input: the residual with noise added."""


@MODELS.register_module()
class RVD(nn.Module):
    """Forecasts a video one frame at a time.

    A recurrent predictor guesses the next frame, and a diffusion U-Net generates the residual, which is the
    true frame minus that guess. The U-Net is conditioned on the past by a second recurrent network,
    `context`.

    The U-Net has a level for each of `dim_mults`, with that many times `dim` channels. The arguments named
    `transform_` size the predictor, and `transform_dim_mults=None` leaves it out.
    """

    def __init__(
        self,
        channels: Literal[1, 3] = 3,
        dim: PositiveInt = 48,
        dim_mults: Multipliers = (1, 2, 4, 8),
        context_dim_factor: PositiveInt = 1,
        transform_dim_factor: PositiveInt = 1,
        transform_dim_mults: Multipliers | None = (1, 2, 2, 4),
        timesteps: Annotated[int, Field(ge=1, le=100_000)] = 1600,
        pred_mode: Literal["noise", "pred_true"] = "noise",
        backbone: str = "resnet",
    ) -> None:
        super().__init__()
        if backbone.lower() != "resnet":
            raise UserError(
                f"backbone={backbone!r} is not supported. Use 'resnet': the original's ConvNeXt option is "
                "left out, since no published model has it."
            )
        if dim % NORM_GROUPS:
            raise UserError(
                f"dim={dim} is not a multiple of {NORM_GROUPS}. Use {nearest_valid_sizes(dim, NORM_GROUPS)}."
            )
        for name, multipliers in {"dim_mults": dim_mults, "transform_dim_mults": transform_dim_mults}.items():
            if multipliers and multipliers[0] != 1:
                raise UserError(f"{name}={list(multipliers)} must start with 1.")
        self.channels, self.pred_mode, self.process = channels, pred_mode, NoiseSchedule(timesteps)
        self.side_multiple = 2 ** (max(len(dim_mults), len(transform_dim_mults or ())) - 1)
        context_widths = _widths(dim * context_dim_factor, dim_mults)
        self.unet = UNet(channels, _widths(dim, dim_mults), context_widths)
        self.context = RecurrentEncoder(channels, context_widths)
        self.predictor = None
        if transform_dim_mults:
            self.predictor = Predictor(channels, _widths(dim * transform_dim_factor, transform_dim_mults))

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def forward(self, video: Tensor, steps: Tensor | None = None, noise: Tensor | None = None) -> Denoised:
        """Denoise every target frame once. By default each clip's step and the noise are drawn at random."""
        self._check_clip(video, FIRST_TARGET + 1)
        past, frames = video[:, :-1].to(self.dtype), video[:, FIRST_TARGET:].float()
        if steps is None:
            steps = torch.randint(self.process.steps, (len(video),), device=video.device)
        noise = torch.randn(frames.shape, device=video.device) if noise is None else noise

        def before_targets(levels: list[Tensor]) -> list[Tensor]:
            return [level[:, FIRST_TARGET - 1 :].flatten(0, 1) for level in levels]

        guess = torch.zeros_like(frames)
        if self.predictor is not None:
            guess = self.predictor(before_targets(self.predictor.memory(past))).view_as(frames)
        residual, context = frames - guess, before_targets(self.context(past))
        noisy = self.process.add_noise(residual, noise, steps)
        frame_steps = steps[:, None].expand(frames.shape[:2]).flatten()
        output = self.unet(noisy.flatten(0, 1).to(self.dtype), frame_steps, context).view_as(frames)
        return Denoised(output, noise if self.pred_mode == "noise" else residual, guess, noisy)

    def forecast(
        self,
        given: Tensor,
        frames: int,
        *,
        sampler: Sampler = "ddim",
        sampling_steps: int = 50,
        clip_noise: bool = True,
        noise: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """Return the `frames` frames that follow the given ones. They are not clamped.

        `clip_noise` clamps each estimate of the residual. `noise` draws standard normal noise (B, C, H, W).
        """
        self._check_clip(given, 1)
        if sampler not in ("ddim", "ancestral") or min(frames, sampling_steps) < 1:
            raise UserError("forecast takes sampler 'ddim' or 'ancestral', and 1 or more frames and steps.")
        ddim = partial(self.process.ddim, count=sampling_steps)
        sample = self.process.ancestral if sampler == "ancestral" else ddim
        draw = noise or partial(torch.randn, given[:, 0].shape, device=given.device)
        context = memory = None
        latest, forecast = given, []
        with torch.no_grad():
            for _ in range(frames):
                context = self.context(latest.to(self.dtype), context)
                frame = sample(partial(self._estimate, [level[:, -1] for level in context], clip_noise), draw)
                if self.predictor is not None:
                    memory = self.predictor.memory(latest.to(self.dtype), memory)
                    frame = frame + self.predictor([level[:, -1] for level in memory])
                forecast.append(frame)
                latest = frame.clamp(-1, 1)[:, None]
            return torch.stack(forecast, dim=1)

    def _estimate(self, context: list[Tensor], clamp: bool, noisy: Tensor, step: int) -> Tensor:
        """Estimate the clean residual from a noisy one, with one call of the U-Net."""
        steps = torch.full((len(noisy),), step, device=noisy.device)
        output = self.unet(noisy.to(self.dtype), steps, context)
        clean = self.process.remove_noise(output, noisy, step) if self.pred_mode == "noise" else output
        return clean.clamp(-RESIDUAL_RANGE, RESIDUAL_RANGE) if clamp else clean

    def _check_clip(self, video: Tensor, min_frames: int) -> None:
        if video.ndim != 5 or video.shape[2] != self.channels or video.shape[1] < min_frames:
            raise UserError(
                f"RVD needs clips (B, T, {self.channels}, H, W) with T of {min_frames} or more here, and got "
                f"{tuple(video.shape)}."
            )
        self.check_size(*video.shape[3:])

    def check_size(self, height: int, width: int) -> None:
        check_sides("RVD", height, width, self.side_multiple)


def _widths(base: int, multipliers: Sequence[int]) -> list[int]:
    return [base * multiplier for multiplier in multipliers]
