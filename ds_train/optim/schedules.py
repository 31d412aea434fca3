"""The built-in schedules. Each gives the factor on the rate, from a network's count of updates."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import NonNegativeFloat

from ds_train.config.lengths import Clock, Length
from ds_train.errors import UserError
from ds_train.registry import SCHEDULES

Schedule = Callable[[int], float]
NO_WARMUP = Length(0)


@dataclass(frozen=True)
class Timeline:
    """Lengths as one network sees them. In a GAN it is updated in only some of the steps."""

    clock: Clock
    length: Length
    is_active: Callable[[int], bool]

    def updates(self, length: Length) -> int:
        """A count of steps is taken as the network's own updates, and epochs as the updates in them."""
        return self._planned(length) if length.unit == "epochs" else int(length.count)

    def total(self) -> int:
        return self._planned(self.length)

    def _planned(self, length: Length) -> int:
        return sum(map(self.is_active, range(self.clock.steps(length))))


def _warmed_up(after: Schedule, warmup: int, start: float) -> Schedule:
    return lambda update: start + (1 - start) * update / warmup if update < warmup else after(update)


@SCHEDULES.register_module(name="Constant")
def constant(timeline: Timeline, warmup: Length = NO_WARMUP, warmup_from: NonNegativeFloat = 0.0) -> Schedule:
    return _warmed_up(lambda _: 1.0, timeline.updates(warmup), warmup_from)


@SCHEDULES.register_module(name="Cosine")
def cosine(
    timeline: Timeline,
    final: NonNegativeFloat = 0.0,
    length: Length | None = None,
    warmup: Length = NO_WARMUP,
    warmup_from: NonNegativeFloat = 0.0,
) -> Schedule:
    first, last = timeline.updates(warmup), timeline.total() if length is None else timeline.updates(length)

    def factor(update: int) -> float:
        progress = min(1, (update - first) / max(1, last - first))
        return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2

    return _warmed_up(factor, first, warmup_from)


@SCHEDULES.register_module(name="MultiStep")
def multi_step(
    timeline: Timeline,
    milestones: list[Length],
    gamma: NonNegativeFloat = 0.1,
    warmup: Length = NO_WARMUP,
    warmup_from: NonNegativeFloat = 0.0,
) -> Schedule:
    drops = [timeline.updates(milestone) for milestone in milestones]

    def factor(update: int) -> float:
        return gamma ** sum(update >= drop for drop in drops)

    return _warmed_up(factor, timeline.updates(warmup), warmup_from)


@SCHEDULES.register_module(name="Exponential")
def exponential(
    timeline: Timeline,
    every: Length,
    gamma: NonNegativeFloat,
    final: NonNegativeFloat = 0.0,
    warmup: Length = NO_WARMUP,
    warmup_from: NonNegativeFloat = 0.0,
) -> Schedule:
    if not (interval := timeline.updates(every)):
        raise UserError(f"every={every} holds no update of this network. Make it longer.")

    def factor(update: int) -> float:
        return max(final, gamma ** (update // interval))

    return _warmed_up(factor, timeline.updates(warmup), warmup_from)
