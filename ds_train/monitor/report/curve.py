"""A metric's values over a run of any length, reduced to what a chart can show."""

import math
import statistics
from typing import NamedTuple

MOST_BINS = 300


class Bin(NamedTuple):
    """Neighbouring points. A long run's spikes stay visible in `highest` and `lowest`."""

    step: float
    first_step: int
    last_step: int
    mean: float
    highest: float
    lowest: float


class Curve:
    """Takes about `count` points, one at a time, and holds only those of one bin."""

    def __init__(self, count: int) -> None:
        self.points_per_bin = math.ceil(count / MOST_BINS)
        self.bins: list[Bin] = []
        self.latest = math.nan
        self._steps: list[int] = []
        self._values: list[float] = []

    def add(self, step: int, value: float) -> None:
        self._steps.append(step)
        self._values.append(value)
        if len(self._steps) == self.points_per_bin:
            self.close_bin()

    def close_bin(self) -> None:
        """Sum up the points that wait. Call it after the last one too."""
        steps, values = self._steps, self._values
        if steps:
            means = statistics.fmean(steps), statistics.fmean(values)
            self.bins.append(Bin(means[0], min(steps), max(steps), means[1], max(values), min(values)))
            self.latest, self._steps, self._values = values[-1], [], []
