"""Order and randomness as functions of position, so that they are the same on any layout."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch


def stable_hash(*parts: int | str) -> int:
    """A 63-bit hash that is the same on every machine and in every release."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def seed_host(seed: int) -> None:
    """Seed the CPU generators of torch, NumPy and Python."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed those generators for a while, and leave the caller's random numbers as they were."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            seed_host(seed)
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def shuffled(index: int, size: int, key: int) -> int:
    """Item `index` of a random permutation of `range(size)`, in constant time and memory.

    A Feistel network permutes the numbers of an even bit width, and results beyond `size` go round again.
    """
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(6):
            left, right = right, (left + stable_hash(key, turn, right)) & mask
        if (index := left << bits | right) < size:
            return index


class Draw(NamedTuple):
    """A sample, and the seed of its augmentation."""

    sample: int
    seed: int


@dataclass(frozen=True)
class MicroBatch:
    draws: tuple[Draw, ...]
    seed: int
    """For the networks' own randomness, such as dropout."""
    padding: bool = False
    """A repeat that only keeps this rank in step with the others."""
    replaced: dict[int, list[str]] = field(default_factory=dict)
    """Once it is read: the places that hold a substitute, with what failed there."""
    shape: Any = None
    """What its samples have in common, if the data set plans that."""


class TrainingOrder:
    """An endless run of shuffled epochs, cut into numbered micro-batches and those grouped into steps.

    A data set may offer `shapes` of micro-batches, each with its number of samples. They come in rounds
    that hold each shape once, so where a micro-batch starts is known without going through those before.
    """

    def __init__(
        self,
        size: int,
        batch_size: int,
        micro_batch_size: int,
        seed: int,
        shapes: Sequence[tuple[Any, int]] = (),
    ) -> None:
        self.size, self.per_step, self.seed = size, batch_size // micro_batch_size, seed
        self.shapes = list(shapes) or [(None, micro_batch_size)]
        self.per_round = sum(count for _, count in self.shapes)

    @property
    def steps_per_epoch(self) -> Fraction:
        return Fraction(self.size * len(self.shapes), self.per_round * self.per_step)

    def samples_in(self, steps: range) -> int:
        first, end = (self._place(step * self.per_step)[1].start for step in (steps.start, steps.stop))
        return end - first

    def micro_batches(self, steps: range, rank: int, ranks: int) -> Iterator[MicroBatch]:
        for step in steps:
            for number in range(rank, self.per_step, ranks):
                shape, positions = self._place(step * self.per_step + number)
                seed = stable_hash(self.seed, "step", step, number)
                yield MicroBatch(tuple(map(self._draw, positions)), seed, shape=shape)

    def _place(self, micro_batch: int) -> tuple[Any, range]:
        """The shape and the positions of the run's micro-batch of this number."""
        rounds, turn = divmod(micro_batch, len(self.shapes))
        turns = sorted(
            range(len(self.shapes)), key=lambda each: stable_hash(self.seed, "round", rounds, each)
        )
        first = rounds * self.per_round + sum(self.shapes[each][1] for each in turns[:turn])
        shape, count = self.shapes[turns[turn]]
        return shape, range(first, first + count)

    def _draw(self, position: int) -> Draw:
        epoch, index = divmod(position, self.size)
        sample = shuffled(index, self.size, stable_hash(self.seed, "epoch", epoch))
        return Draw(sample, stable_hash(self.seed, "sample", position))


def held_out_order(
    samples: list[int], micro_batch_size: int, seed: int, rank: int, ranks: int
) -> list[MicroBatch]:
    """This rank's share of one pass. All shares are equally long, or ZeRO-3 would hang."""
    groups = [samples[first : first + micro_batch_size] for first in range(0, len(samples), micro_batch_size)]
    share = []
    for number in range(rank, len(groups) + -len(groups) % ranks, ranks):
        group = groups[number % len(groups)]
        draws = tuple(Draw(sample, stable_hash(seed, "held-out sample", sample)) for sample in group)
        share.append(MicroBatch(draws, stable_hash(seed, "held-out batch", group[0]), number >= len(groups)))
    return share


def evenly_spaced(count: int | None, size: int) -> list[int]:
    """At most `count` indices, evenly over `range(size)`. The first few of a folder are seldom typical."""
    count = size if count is None else min(count, size)
    return [index * size // count for index in range(count)]
