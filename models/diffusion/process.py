"""The noise schedule, and the two ways back from noise. It is no module, so no cast can round it."""

import itertools
import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

Sampler = Literal["ddim", "ancestral"]
Estimate = Callable[[Tensor, int], Tensor]
"""The clean picture, from a noisy one and its step."""


class Process:
    def __init__(self, steps: int) -> None:
        times = torch.arange(steps + 1, dtype=torch.float64, device="cpu") / steps
        curve = ((times + 0.008) / 1.008 * math.pi / 2).cos().square()
        betas = (1 - curve[1:] / curve[:-1]).clamp(max=0.999)
        kept = (1 - betas).cumprod(dim=0)
        self.steps = steps
        self.betas: list[float] = betas.tolist()
        self.kept: list[float] = [*kept.tolist(), 1.0]
        """The share of the variance that is signal, after each step. Step -1 is the clean picture."""
        self._scales = torch.stack([kept, 1 - kept]).sqrt().float()

    def noised(self, clean: Tensor, noise: Tensor, steps: Tensor) -> Tensor:
        """`steps` has one value for each index of the first axis."""
        self._scales = self._scales.to(steps.device)
        signal, spread = self._scales[:, steps].view(2, -1, *[1] * (clean.ndim - 1))
        return signal * clean + spread * noise

    def without(self, noise: Tensor, noisy: Tensor, step: int) -> Tensor:
        return (noisy - math.sqrt(1 - self.kept[step]) * noise) / math.sqrt(self.kept[step])

    def variance(self, step: int) -> float:
        """Of the picture one step earlier, given this one and the clean one."""
        return self.betas[step] * (1 - self.kept[step - 1]) / (1 - self.kept[step])

    def ancestral(self, estimate: Estimate, draw: Callable[[], Tensor]) -> Tensor:
        x = draw()
        for step in reversed(range(self.steps)):
            beta, now, before = self.betas[step], self.kept[step], self.kept[step - 1]
            mixed = beta * math.sqrt(before) * estimate(x, step) + (1 - before) * math.sqrt(1 - beta) * x
            x = mixed / (1 - now)
            if step:
                x = x + math.sqrt(self.variance(step)) * draw()
        return x

    def ddim(self, estimate: Estimate, draw: Callable[[], Tensor], count: int) -> Tensor:
        """It visits the middles of equal parts: at the last step, an error in the noise would swamp all."""
        count, x = min(count, self.steps), draw()
        visited = [(2 * part + 1) * self.steps // (2 * count) for part in reversed(range(count))]
        for step, following in itertools.pairwise([*visited, -1]):
            now, then, clean = self.kept[step], self.kept[following], estimate(x, step)
            x = math.sqrt(then) * clean + math.sqrt((1 - then) / (1 - now)) * (x - math.sqrt(now) * clean)
        return x
