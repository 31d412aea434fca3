"""A video as a sequence of steps, and the stretches of it that make samples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ds_train.models.detection.scoring.segments import Segments

TRIES = 200

Steps = Annotated[int, Field(gt=0, le=1_000_000)]
Overlap = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True)
class Clock:
    """When step 0 is, and how long a step lasts, in seconds."""

    origin: float
    step: float

    def seconds(self, steps: Any) -> Any:
        return self.origin + steps * self.step

    def steps(self, seconds: np.ndarray) -> np.ndarray:
        return (seconds - self.origin) / self.step


@dataclass(frozen=True)
class Excerpt:
    """What a sample shows."""

    video: str
    duration: float
    clock: Clock
    span: tuple[float, float]
    windows: int
    """How many the video is cut into, or 0 if it is taken whole."""
    actions: Segments
    """Those of the whole video, in seconds."""


@dataclass(frozen=True)
class Track:
    video: str
    duration: float
    clock: Clock
    steps: int
    read: Callable[[range, int], Tensor]
    """Features (T, C) or frames (T, H, W, 3) for these steps, padded to so many."""

    def sample(
        self, span: range, length: int, windows: int = 0, actions: Segments | None = None
    ) -> dict[str, Any]:
        clock = Clock(self.clock.seconds(span.start), self.clock.step)
        shown = (clock.origin, clock.seconds(len(span))) if windows > 1 else (0.0, self.duration)
        actions = Segments.of([], []) if actions is None else actions
        span = range(min(span.start, self.steps), min(span.stop, self.steps))
        return {
            "inputs": self.read(span, length),
            "mask": torch.arange(length) < len(span),
            "excerpt": Excerpt(self.video, self.duration, clock, shown, windows, actions),
        }


def sliding_windows(steps: int, size: int, overlap: float) -> list[range]:
    """The last is moved back to end on the last step."""
    last = max(0, steps - size)
    hop = max(1, int(size * (1 - overlap) + 1e-9))
    return [range(start, min(start + size, steps)) for start in [*range(0, last, hop), last]]


def shares_inside(times: np.ndarray, start: Any, end: Any) -> np.ndarray:
    return (np.minimum(times[:, 1], end) - np.maximum(times[:, 0], start)).clip(0) / (
        times[:, 1] - times[:, 0]
    )


def in_window(targets: Segments, window: range, more_than: float) -> Segments:
    """A window reaches from its first step to its last."""
    return _moved(
        targets[shares_inside(targets.times, window[0], window[-1]) > more_than], window[0], window[-1]
    )


def truncated(
    steps: int, targets: Segments, longest: int, at_least: float, ratios: tuple[float, float] | None
) -> tuple[range, Segments]:
    """A random stretch that holds an action, if the tries find one."""
    length = min(steps, longest)
    if steps <= longest and ratios:
        least, most = (min(max(round(ratio * steps), 1), steps) for ratio in ratios)
        length = int(torch.randint(least, most + 1, ()))
    if length == steps:
        return range(steps), targets
    starts = torch.randint(steps - length + 1, (TRIES, 1)).numpy()
    inside = shares_inside(targets.times, starts, starts + length) >= at_least
    chosen = next(iter(np.flatnonzero(inside.any(axis=1))), TRIES - 1)
    start = starts[chosen].item()
    return range(start, start + length), _moved(targets[inside[chosen]], start, start + length)


def _moved(targets: Segments, start: int, end: int) -> Segments:
    return Segments(targets.times.clip(start, end) - start, targets.labels, targets.scores)
