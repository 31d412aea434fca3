"""Defines the diffusion process: a cosine noise schedule, and two samplers.

The ancestral sampler, that of DDPM, undoes every step and adds new noise. DDIM skips steps, and adds none.
"""

import itertools
import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

Sampler = Literal["ddim", "ancestral"]
Estimate = Callable[[Tensor, int], Tensor]
"""A function that estimates the clean picture from a noisy one and its step."""


class NoiseSchedule:
    """The noise schedule. It is not an `nn.Module`, so that casting the model cannot round it."""

    def __init__(self, steps: int) -> None:
        times = torch.arange(steps + 1, dtype=torch.float64, device="cpu") / steps
        # The offset 0.008 and the cap 0.999 are those of Nichol and Dhariwal's cosine schedule.
        curve = ((times + 0.008) / 1.008 * math.pi / 2).cos().square()
        betas = (1 - curve[1:] / curve[:-1]).clamp(max=0.999)
        alpha_bars = (1 - betas).cumprod(dim=0)
        self.steps = steps
        self.betas: list[float] = betas.tolist()
        """The variance of the noise that each step adds."""
        self.alpha_bars: list[float] = [*alpha_bars.tolist(), 1.0]
        """The signal's share of the variance after each step (alpha bar). Step -1 is the clean picture."""
        self._scales = torch.stack([alpha_bars, 1 - alpha_bars]).sqrt().float()

    def add_noise(self, clean: Tensor, noise: Tensor, steps: Tensor) -> Tensor:
        """Mix `noise` into `clean`. `steps` has one diffusion step for each index of the first axis."""
        self._scales = self._scales.to(steps.device, non_blocking=not steps.is_cpu)
        signal_scale, noise_scale = self._scales[:, steps].view(2, -1, *[1] * (clean.ndim - 1))
        return signal_scale * clean + noise_scale * noise

    def remove_noise(self, noise: Tensor, noisy: Tensor, step: int) -> Tensor:
        """Return the clean picture that `noisy` came from, if `noise` is what was mixed in."""
        return (noisy - math.sqrt(1 - self.alpha_bars[step]) * noise) / math.sqrt(self.alpha_bars[step])

    def variance(self, step: int) -> float:
        """Return the variance of the picture one step earlier, given this step's and the clean one."""
        return self.betas[step] * (1 - self.alpha_bars[step - 1]) / (1 - self.alpha_bars[step])

    def ancestral(self, estimate: Estimate, draw: Callable[[], Tensor]) -> Tensor:
        """Sample a picture as DDPM does, through every step. `draw` returns standard normal noise."""
        x = draw()
        for step in reversed(range(self.steps)):
            beta, alpha_bar, previous = self.betas[step], self.alpha_bars[step], self.alpha_bars[step - 1]
            mixed = beta * math.sqrt(previous) * estimate(x, step) + (1 - previous) * math.sqrt(1 - beta) * x
            x = mixed / (1 - alpha_bar)
            if step:
                x = x + math.sqrt(self.variance(step)) * draw()
        return x

    def ddim(self, estimate: Estimate, draw: Callable[[], Tensor], count: int) -> Tensor:
        """Sample a picture with DDIM in `count` steps. `draw` returns the noise to start from.

        The schedule is cut into `count` equal parts, and the middle of each is visited. That avoids the
        noisiest step, where an error in the predicted noise would swamp the estimate.
        """
        count, x = min(count, self.steps), draw()
        visited = [(2 * part + 1) * self.steps // (2 * count) for part in reversed(range(count))]
        for step, following in itertools.pairwise([*visited, -1]):
            alpha_bar, next_alpha_bar = self.alpha_bars[step], self.alpha_bars[following]
            clean = estimate(x, step)
            noise = x - math.sqrt(alpha_bar) * clean
            x = math.sqrt(next_alpha_bar) * clean + math.sqrt((1 - next_alpha_bar) / (1 - alpha_bar)) * noise
        return x
