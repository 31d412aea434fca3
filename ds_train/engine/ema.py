"""An exponential moving average of the fp32 masters, sharded as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ds_train.engine.shards import Shards
from ds_train.errors import Interrupted


class MovingAverage:
    """Follows the weights up to update `start`. After that it averages them at every `every`-th update."""

    def __init__(self, shards: Shards, decay: float, start: int, every: int) -> None:
        self.shards = shards
        self.decay = decay
        self.start = start
        self.every = every
        self.values = [master.detach().clone() for master in shards.masters]

    @torch.no_grad()
    def update(self, updates: int) -> None:
        if updates <= self.start:
            torch._foreach_copy_(self.values, self.shards.masters)
        elif (updates - self.start) % self.every == 0:
            torch._foreach_lerp_(self.values, self.shards.masters, 1 - self.decay)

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
