"""Forecasts that repeat: their noise follows from a seed and the given frames alone."""

import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

from ds_train.data.order import stable_hash
from ds_train.models.common.pixels import to_model_input
from ds_train.models.diffusion.process import Sampler
from ds_train.models.diffusion.rvd import RVD


@dataclass(frozen=True)
class Forecaster:
    model: RVD
    sampler: Sampler
    sampling_steps: int
    clip_noise: bool
    seed: int = 0

    def __call__(self, given: Tensor, frames: int, members: int = 1) -> Tensor:
        """Clamped forecasts (B, members, T, C, H, W), from uint8 frames (B, T, H, W, C)."""
        generators = [
            torch.Generator().manual_seed(stable_hash(self.seed, zlib.crc32(clip.numpy().tobytes()), member))
            for clip in given.cpu()
            for member in range(members)
        ]
        signal = to_model_input(given, channel_axis=2).repeat_interleave(members, dim=0)

        def noise() -> Tensor:
            return torch.stack([torch.randn(signal.shape[2:], generator=each) for each in generators]).to(
                signal
            )

        forecast = self.model.forecast(
            signal,
            frames,
            sampler=self.sampler,
            sampling_steps=self.sampling_steps,
            clip_noise=self.clip_noise,
            noise=noise,
        )
        return forecast.clamp(-1, 1).unflatten(0, (-1, members))


def crps(truth: Tensor, ensemble: Tensor) -> Tensor:
    """The continuous ranked probability score of each clip. `ensemble` has the members on axis 1."""
    error = (ensemble - truth[:, None]).abs().flatten(1).mean(dim=1)
    spread = [(ensemble - member[:, None]).abs().flatten(1).mean(dim=1) for member in ensemble.unbind(dim=1)]
    return error - torch.stack(spread).mean(dim=0) / 2
