"""`optim.max_loss`."""

import math

import torch
from torch import Tensor

from ds_train.distributed.ranks import Ranks


class LossLimit:
    """Judges the mean over a step's whole batch, so that no layout changes the verdict."""

    def __init__(self, limit: float | None, accumulation: int, ranks: Ranks) -> None:
        self.limit, self.accumulation, self.ranks = limit, accumulation, ranks
        self.weighted_losses: list[Tensor] = []
        self.weights: list[float] = []
        self.excess: float | None = None
        """The latest step's loss, if it was finite and above the limit."""

    def exceeded_by(self, loss: Tensor, weight: float) -> bool:
        """Take each micro-batch's loss. It can be true only for a step's last, and then on all ranks."""
        if self.limit is None:
            return False
        self.weighted_losses.append(loss.double() * weight)
        self.weights.append(weight)
        if len(self.weights) < self.accumulation:
            return False
        total, weight = (self.ranks.mean(torch.stack(self.weighted_losses)), self.ranks.mean(self.weights))
        mean = total / weight if weight else math.nan
        self.weighted_losses, self.weights = [], []
        self.excess = mean if self.limit < mean < math.inf else None
        return self.excess is not None
