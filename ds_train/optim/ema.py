"""An exponential moving average of the fp32 masters, sharded as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ds_train.config.schema import Ema
from ds_train.distributed.shards import Shards
from ds_train.errors import Interrupted


class MovingAverage:
    """Follows the weights until its first averaging, which comes `every` updates after update `start`."""

    def __init__(self, shards: Shards, settings: Ema, start: int) -> None:
        self.shards = shards
        self.decay = settings.decay
        self.start = start
        self.every = settings.every
        self.values = [master.detach().clone() for master in shards.masters]
        self.bias = 1.0 if settings.bias_correction else 0.0
        """The share that a plain average would still give to its start. It is divided out, as in Adam."""

    @torch.no_grad()
    def update(self, updates: int) -> None:
        if updates > self.start and (updates - self.start) % self.every == 0:
            self.bias *= self.decay
            torch._foreach_lerp_(self.values, self.shards.masters, (1 - self.decay) / (1 - self.bias))
        elif updates <= self.start or self.bias == 1:
            torch._foreach_copy_(self.values, self.shards.masters)

    @torch.no_grad()
    def swap(self) -> None:
        for master, average in zip(self.shards.masters, self.values, strict=True):
            for live, kept in zip(master.view(-1).split(2**24), average.view(-1).split(2**24), strict=True):
                spare = live.clone()  # In parts, so that no third copy of the weights is needed.
                live.copy_(kept)
                kept.copy_(spare)
        self.shards.publish()


@contextmanager
def swapped_in(averages: list[MovingAverage]) -> Iterator[None]:
    """Inside, the networks compute with their averages. Training goes on bit for bit afterwards."""

    def swap() -> None:
        for average in averages:
            average.swap()

    swap()
    try:
        yield
    except Interrupted:  # After any other error there is no swapping back: it takes all ranks.
        swap()
        raise
    swap()
