"""Cuts a video into samples: sliding windows, or a random crop in time.

A detector sees a video as a sequence of evenly spaced steps, each a row of features or a few frames. Its
targets are the labelled actions, with their start and end measured in steps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ds_train.models.detection.scoring.segments import Segments

CROP_TRIES = 200
"""How many random crops are drawn in search of one that holds an action."""
NO_ACTIONS = Segments.of([], [])

Steps = Annotated[int, Field(gt=0, le=1_000_000)]
Overlap = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True)
class Clock:
    """A conversion between steps and seconds. `origin` is the time of step 0, and `step` a step's length."""

    origin: float
    step: float

    def seconds(self, steps: Any) -> Any:
        return self.origin + steps * self.step

    def steps(self, seconds: np.ndarray) -> np.ndarray:
        return (seconds - self.origin) / self.step


@dataclass(frozen=True)
class Excerpt:
    """The part of a video that a sample covers, with what is needed to score its detections in seconds."""

    video: str
    duration: float
    clock: Clock
    """Converts the sample's steps to seconds in the video."""
    span: tuple[float, float]
    """The sample's start and end, in seconds."""
    windows: int
    """The number of windows that the video is cut into, or 0 if it is taken whole."""
    actions: Segments
    """The video's actions, in seconds. Windows after the first have only those that they overlap, and a
    random crop for training has none."""


@dataclass(frozen=True)
class Track:
    """One video as a sequence of `steps` steps, from which samples are read."""

    video: str
    duration: float
    clock: Clock
    steps: int
    read: Callable[[range, int], Tensor]
    """`read(span, length)` returns features (T, C) or frames (T, H, W, 3), padded to `length` steps."""

    def sample(
        self, span: range, length: int, windows: int = 0, actions: Segments = NO_ACTIONS
    ) -> dict[str, Any]:
        """Read the steps in `span` as a sample, padded to `length`. Its mask is false on the padding."""
        clock = Clock(self.clock.seconds(span.start), self.clock.step)
        seconds = (clock.origin, clock.seconds(len(span))) if windows > 1 else (0.0, self.duration)
        span = range(min(span.start, self.steps), min(span.stop, self.steps))
        return {
            "inputs": self.read(span, length),
            "mask": torch.arange(length) < len(span),
            "excerpt": Excerpt(self.video, self.duration, clock, seconds, windows, actions),
        }


def sliding_windows(steps: int, size: int, overlap: float) -> list[range]:
    """Return overlapping windows that cover all steps. The last is moved back to end on the last step."""
    last = max(0, steps - size)
    # The 1e-9 keeps a whole number from being rounded down by a floating-point error.
    hop = max(1, int(size * (1 - overlap) + 1e-9))
    return [range(start, min(start + size, steps)) for start in [*range(0, last, hop), last]]


def shares_inside(times: np.ndarray, start: Any, end: Any) -> np.ndarray:
    """Return the share of each segment (N, 2) that lies between `start` and `end`, which broadcast."""
    inside = (np.minimum(times[:, 1], end) - np.maximum(times[:, 0], start)).clip(0)
    return inside / (times[:, 1] - times[:, 0])


def in_window(targets: Segments, window: range, more_than: float) -> Segments:
    """Return the targets with more than this share inside the window, clipped to it and relative to it."""
    start, end = window[0], window[-1]  # The window ends at its last step, not one step later.
    return _relative_to(targets[shares_inside(targets.times, start, end) > more_than], start, end)


def random_crop(
    steps: int, targets: Segments, longest: int, at_least: float, ratios: tuple[float, float] | None
) -> tuple[range, Segments]:
    """Choose a random crop of at most `longest` steps, and return it with its targets, relative to its start.

    The crop holds the share `at_least` of some action, unless `CROP_TRIES` draws find no such crop. A video
    that is short enough already is cropped to a random share between the two `ratios`, if they are given.
    """
    length = min(steps, longest)
    if steps <= longest and ratios:
        least, most = (min(max(round(ratio * steps), 1), steps) for ratio in ratios)
        length = int(torch.randint(least, most + 1, ()))
    if length == steps:
        return range(steps), targets
    starts = torch.randint(steps - length + 1, (CROP_TRIES, 1)).numpy()
    inside = shares_inside(targets.times, starts, starts + length) >= at_least
    chosen = next(iter(np.flatnonzero(inside.any(axis=1))), CROP_TRIES - 1)
    start = starts[chosen].item()
    return range(start, start + length), _relative_to(targets[inside[chosen]], start, start + length)


def _relative_to(targets: Segments, start: int, end: int) -> Segments:
    """Clip the targets to `start` and `end`, and measure them from `start`."""
    return Segments(targets.times.clip(start, end) - start, targets.labels, targets.scores)
