"""The model. Clips are (B, T, C, H, W) in [-1, 1]."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ds_train.errors import UserError
from ds_train.models.common.sizes import check_sides, nearest
from ds_train.models.diffusion.layers import GROUPS
from ds_train.models.diffusion.networks import Memory, Predictor, UNet
from ds_train.models.diffusion.process import Process, Sampler
from ds_train.registry import MODELS

FIRST_TARGET = 2
RESIDUAL_RANGE = 2

Multipliers = Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=12)]


@dataclass(frozen=True)
class Denoised:
    """Each is (B, T - 2, C, H, W), for the frames from the third on."""

    output: Tensor
    target: Tensor
    guess: Tensor
    noisy: Tensor


@MODELS.register_module()
class RVD(nn.Module):
    """A predictor guesses each frame, and a U-Net generates what the guess misses."""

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
        if dim % GROUPS:
            raise UserError(f"dim={dim} is not a multiple of {GROUPS}. Use {nearest(dim, GROUPS)}.")
        for name, multipliers in {"dim_mults": dim_mults, "transform_dim_mults": transform_dim_mults}.items():
            if multipliers and multipliers[0] != 1:
                raise UserError(f"{name}={list(multipliers)} must start with 1.")
        self.channels, self.pred_mode, self.process = channels, pred_mode, Process(timesteps)
        self.side_multiple = 2 ** (max(len(dim_mults), len(transform_dim_mults or ())) - 1)
        context_widths = _widths(dim * context_dim_factor, dim_mults)
        self.unet = UNet(channels, _widths(dim, dim_mults), context_widths)
        self.context = Memory(channels, context_widths)
        self.predictor = None
        if transform_dim_mults:
            self.predictor = Predictor(channels, _widths(dim * transform_dim_factor, transform_dim_mults))

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def forward(self, video: Tensor, steps: Tensor | None = None, noise: Tensor | None = None) -> Denoised:
        """Denoise every target frame once. By default each clip's step and the noise are drawn at random."""
        self._check(video, FIRST_TARGET + 1)
        past, frames = video[:, :-1].to(self.dtype), video[:, FIRST_TARGET:].float()
        steps = (
            torch.randint(self.process.steps, (len(video),), device=video.device) if steps is None else steps
        )
        noise = torch.randn(frames.shape, device=video.device) if noise is None else noise

        def before_targets(levels: list[Tensor]) -> list[Tensor]:
            return [level[:, FIRST_TARGET - 1 :].flatten(0, 1) for level in levels]

        guess = torch.zeros_like(frames)
        if self.predictor is not None:
            guess = self.predictor(before_targets(self.predictor.memory(past))).view_as(frames)
        residual, context = frames - guess, before_targets(self.context(past))
        noisy = self.process.noised(residual, noise, steps)
        each_step = steps[:, None].expand(frames.shape[:2]).flatten()
        output = self.unet(noisy.flatten(0, 1).to(self.dtype), each_step, context).view_as(frames)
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
        """The frames that follow the given ones, not clamped. `noise` draws standard noise (B, C, H, W)."""
        self._check(given, 1)
        if sampler not in ("ddim", "ancestral") or min(frames, sampling_steps) < 1:
            raise UserError("forecast takes sampler 'ddim' or 'ancestral', and 1 or more frames and steps.")
        sample = (
            self.process.ancestral
            if sampler == "ancestral"
            else partial(self.process.ddim, count=sampling_steps)
        )
        draw = noise or partial(torch.randn, given[:, 0].shape, device=given.device)
        following = self._following(
            given, lambda context: sample(partial(self._estimate, context, clip_noise), draw)
        )
        with torch.no_grad():
            return torch.stack(list(islice(following, frames)), dim=1)

    def _following(self, latest: Tensor, residual: Callable[[list[Tensor]], Tensor]) -> Iterator[Tensor]:
        context = memory = None
        while True:
            context = self.context(latest.to(self.dtype), context)
            frame = residual([level[:, -1] for level in context])
            if self.predictor is not None:
                memory = self.predictor.memory(latest.to(self.dtype), memory)
                frame = frame + self.predictor([level[:, -1] for level in memory])
            yield frame
            latest = frame.clamp(-1, 1)[:, None]

    def _estimate(self, context: list[Tensor], clip: bool, noisy: Tensor, step: int) -> Tensor:
        output = self.unet(
            noisy.to(self.dtype), torch.full((len(noisy),), step, device=noisy.device), context
        )
        clean = self.process.without(output, noisy, step) if self.pred_mode == "noise" else output
        return clean.clamp(-RESIDUAL_RANGE, RESIDUAL_RANGE) if clip else clean

    def _check(self, video: Tensor, frames: int) -> None:
        if video.ndim != 5 or video.shape[2] != self.channels or video.shape[1] < frames:
            raise UserError(
                f"RVD needs clips (B, T, {self.channels}, H, W) with T of {frames} or more here, and got "
                f"{tuple(video.shape)}."
            )
        self.check_size(*video.shape[3:])

    def check_size(self, height: int, width: int) -> None:
        check_sides("RVD", height, width, self.side_multiple)


def _widths(base: int, multipliers: Sequence[int]) -> list[int]:
    return [base * each for each in multipliers]
