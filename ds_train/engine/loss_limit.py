"""`optim.max_loss`."""

import math

import torch
from torch import Tensor

from ds_train.engine.ranks import Ranks


class LossLimit:
    """Judges the mean over a step's whole batch, so that no layout changes the verdict."""

    def __init__(self, limit: float | None, accumulation: int, ranks: Ranks) -> None:
        self.limit, self.accumulation, self.ranks = limit, accumulation, ranks
        self.losses: list[Tensor] = []
        self.excess: float | None = None
        """The latest step's loss, if it was finite and above the limit."""

    def is_passed_with(self, loss: Tensor) -> bool:
        """Takes each micro-batch's loss. It can be true only for a step's last, and then on all ranks."""
        if self.limit is None:
            return False
        self.losses.append(loss.reshape(()))
        if len(self.losses) < self.accumulation:
            return False
        mean = self.ranks.mean(torch.stack(self.losses).double())
        self.losses, self.excess = [], mean if self.limit < mean < math.inf else None
        return self.excess is not None
