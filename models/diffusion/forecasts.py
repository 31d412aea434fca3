"""Makes reproducible forecasts, and scores an ensemble of them.

An ensemble is several forecasts of the same clip from different noise, and each is called a member.
"""

import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

from ds_train.data.order import stable_hash
from ds_train.models.common.pixels import to_model_input
from ds_train.models.diffusion.noise_schedule import Sampler
from ds_train.models.diffusion.rvd import RVD


@dataclass(frozen=True)
class Forecaster:
    """A model with its sampling options.

    A forecast's noise depends only on `seed`, the given frames and the member's index, and so not on the
    batch that the clip is in.
    """

    model: RVD
    sampler: Sampler
    sampling_steps: int
    clip_noise: bool
    """Whether each step's estimate of the clean picture is clamped to its possible range."""
    seed: int = 0

    def __call__(self, given: Tensor, frames: int, members: int = 1) -> Tensor:
        """Continue uint8 clips (B, T, H, W, C). The result is (B, members, frames, C, H, W) in [-1, 1]."""
        generators = [
            torch.Generator().manual_seed(stable_hash(self.seed, zlib.crc32(clip.numpy().tobytes()), member))
            for clip in given.cpu()
            for member in range(members)
        ]
        signal = to_model_input(given, channel_axis=2).repeat_interleave(members, dim=0)

        def noise() -> Tensor:
            draws = [torch.randn(signal.shape[2:], generator=generator) for generator in generators]
            return torch.stack(draws).to(signal)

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
    """Return each clip's continuous ranked probability score. `ensemble` has the members on axis 1.

    It is the members' mean absolute error, less half their mean distance from each other. Lower is better.
    """
    error = (ensemble - truth[:, None]).abs().flatten(1).mean(dim=1)
    spread = [(ensemble - member[:, None]).abs().flatten(1).mean(dim=1) for member in ensemble.unbind(dim=1)]
    return error - torch.stack(spread).mean(dim=0) / 2
