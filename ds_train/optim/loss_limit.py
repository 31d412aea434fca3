"""Implements `optim.max_loss`, which skips a step whose loss is too high."""

import math

import torch
import torch.distributed as dist
from torch import Tensor


class LossLimit:
    """Compares a step's loss with the limit, on the device, so that the host does not wait for it.

    It uses the weighted mean over the whole batch, so the result does not depend on the number of ranks.
    """

    def __init__(self, limit: float, accumulation: int) -> None:
        self.limit, self.accumulation = limit, accumulation
        self.pending: list[Tensor] = []
        """For each of this step's micro-batches so far: its weighted loss and its weight."""
        self.mean = torch.tensor(math.nan)
        """The latest step's loss."""

    def exceeded_by(self, loss: Tensor, weight: float | Tensor) -> Tensor:
        """Record one micro-batch's loss, and return whether the step's mean is above the limit.

        All ranks must call this for every micro-batch. It can be true only for a step's last one, and is then
        true on all ranks.
        """
        loss = loss.double()
        self.pending.append(torch.stack([loss, torch.ones_like(loss)]) * weight)
        if len(self.pending) < self.accumulation:
            return torch.zeros_like(loss, dtype=torch.bool)
        totals, self.pending = torch.stack(self.pending).sum(0), []
        dist.all_reduce(totals)
        self.mean = totals[0] / totals[1]
        return (self.mean > self.limit) & self.mean.isfinite()

    def excess(self) -> float | None:
        """Return the latest step's loss, if it was finite and above the limit. This waits for the device."""
        return mean if self.limit < (mean := self.mean.item()) < math.inf else None
