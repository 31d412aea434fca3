"""Keeps an exponential moving average (EMA) of a network's weights.

It averages the masters, which are this rank's fp32 shards of the weights (see distributed/shards.py). So the
EMA is sharded too, and updating it needs no communication.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ds_train.config.schema import Ema
from ds_train.distributed.shards import Shards
from ds_train.errors import Interrupted


class MovingAverage:
    """The EMA of one network's masters on this rank.

    It copies the weights up to update number `start`. From there it averages once in `every` updates, and
    `decay` applies to each such averaging.
    """

    def __init__(self, shards: Shards, settings: Ema, start: int) -> None:
        self.shards = shards
        self.decay = settings.decay
        self.start = start
        self.every = settings.every
        self.values = [master.detach().clone() for master in shards.masters]
        self.initial_share = 1.0 if settings.bias_correction else 0.0
        """The share of the initial values in an uncorrected average: decay^n after n averagings. Bias
        correction divides it out, as in Adam. Without correction it stays 0."""

    @torch.no_grad()
    def update(self, updates: int) -> None:
        """Update the average if that is due. `updates` counts the network's optimizer steps so far."""
        if updates > self.start and (updates - self.start) % self.every == 0:
            self.initial_share *= self.decay
            torch._foreach_lerp_(
                self.values, self.shards.masters, (1 - self.decay) / (1 - self.initial_share)
            )
        elif updates <= self.start or self.initial_share == 1:  # Nothing has been averaged yet.
            torch._foreach_copy_(self.values, self.shards.masters)

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the network's weights with their average. All ranks must call this."""
        for master, average in zip(self.shards.masters, self.values, strict=True):
            # Swapping in chunks avoids a third copy of the weights.
            chunks = zip(master.view(-1).split(2**24), average.view(-1).split(2**24), strict=True)
            for master_chunk, average_chunk in chunks:
                spare = master_chunk.clone()
                master_chunk.copy_(average_chunk)
                average_chunk.copy_(spare)
        self.shards.publish()  # The forward pass reads a copy of the masters.


@contextmanager
def swapped_in(averages: list[MovingAverage]) -> Iterator[None]:
    """Make the networks compute with their averages inside this block. All ranks must enter it.

    Afterwards training continues bit for bit as it would have without the swap.
    """

    def swap() -> None:
        for average in averages:
            average.swap()

    swap()
    try:
        yield
    except Interrupted:  # All ranks raise this exception together, and swapping back needs them all.
        swap()
        raise
    swap()
