"""Implements `optim.max_loss`, which skips a step whose loss is too high."""

import math

import torch
from torch import Tensor

from ds_train.distributed.ranks import Ranks


class LossLimit:
    """Compares a step's loss with the limit.

    It uses the weighted mean over the whole batch, so the result does not depend on the number of ranks.
    """

    def __init__(self, limit: float | None, accumulation: int, ranks: Ranks) -> None:
        self.limit, self.accumulation, self.ranks = limit, accumulation, ranks
        self.weighted_losses: list[Tensor] = []
        self.weights: list[float] = []
        self.excess: float | None = None
        """The latest step's loss, if it was finite and above the limit."""

    def exceeded_by(self, loss: Tensor, weight: float) -> bool:
        """Record one micro-batch's loss, and return whether the step's mean is above the limit.

        All ranks must call this for every micro-batch. It can be true only for a step's last one, and is then
        true on all ranks.
        """
        if self.limit is None:
            return False
        self.weighted_losses.append(loss.double() * weight)
        self.weights.append(weight)
        if len(self.weights) < self.accumulation:
            return False
        weighted_loss = self.ranks.mean(torch.stack(self.weighted_losses).tolist())
        mean_weight = self.ranks.mean(self.weights)
        mean = weighted_loss / mean_weight if mean_weight else math.nan
        self.weighted_losses, self.weights = [], []
        self.excess = mean if self.limit < mean < math.inf else None
        return self.excess is not None
