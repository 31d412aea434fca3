"""Counts the arithmetic of products, convolutions and attention, from the shapes that the profiler sees.

torch's FlopCounterMode would change which kernels run, and with them the bits of the counted steps.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ds_train.task import UNCOUNTED

RECOUNT_AFTER = 500
"""Micro-batches. A loss may gain terms in the course of a run."""

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would announce each start.


class Flops:
    """It counts one micro-batch of each kind, and takes the others of that kind to be the same."""

    def __init__(self, *, enabled: bool, warm_up: int) -> None:
        """`warm_up` leaves out the first of each kind, in which a compiler tries its kernels."""
        self.enabled, self.warm_up = enabled, warm_up
        self.seen: Counter[str] = Counter()
        self.unreported: Counter[str] = Counter()
        self.counted: dict[str, int] = {}

    @contextmanager
    def counting(self, kind: str) -> Iterator[None]:
        due = self.seen[kind] >= self.warm_up and (
            kind not in self.counted or not self.seen[kind] % RECOUNT_AFTER
        )
        self.seen[kind] += 1
        self.unreported[kind] += 1
        if not (self.enabled and due) or torch.autograd._profiler_enabled():
            yield
            return
        with torch.autograd.profiler.profile(record_shapes=True, use_kineto=True) as profile:
            yield
        self.counted[kind] = total(profile.kineto_results.events() if profile.kineto_results else [])

    def take(self) -> int | None:
        """Since the last time, unless some kind has not been counted."""
        kinds, self.unreported = self.unreported, Counter()
        if not kinds.keys() <= self.counted.keys():
            return None
        return sum(self.counted[kind] * times for kind, times in kinds.items())


def total(events: Iterable[Any]) -> int:
    """A kernel that calls another is counted once."""
    flops, busy_until = 0, dict[int, int]()
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.start_ns() < busy_until.get(thread := event.start_thread_id(), 0):
            continue
        if (own := _flops_of(event)) or event.name() == UNCOUNTED:
            flops, busy_until[thread] = flops + own, event.end_ns()
    return flops


def _flops_of(event: Any) -> int:
    name, shapes = event.name().removeprefix("aten::"), event.shapes()
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        left, right = shapes[:2] if name in ("mm", "bmm") else shapes[1:3]
        return 2 * math.prod(left) * right[-1]
    if name == "_convolution":  # A checkpoint may enter `convolution` and leave before the work starts.
        (samples, _, *sides), weight = shapes[:2]
        stride, padding, dilation, transposed = event.concrete_inputs()[3:7]
        if not transposed:
            sides = [
                (side + 2 * padding[axis % len(padding)] - dilation[axis % len(dilation)] * (kernel - 1) - 1)
                // stride[axis % len(stride)]
                + 1
                for axis, (side, kernel) in enumerate(zip(sides, weight[2:], strict=True))
            ]
        return 2 * samples * math.prod(sides) * math.prod(weight)
    if name == "convolution_backward":
        transposed, wanted = event.concrete_inputs()[7], event.concrete_inputs()[10]
        samples, _, *sides = shapes[1 if transposed else 0]
        return 2 * samples * math.prod(sides) * math.prod(shapes[2]) * sum(wanted[:2])
    if name.startswith("_scaled_dot_product_") and "math" not in name:
        backward = name.endswith("backward")
        query, key, value = shapes[backward : backward + 3]
        widths = 3 * query[-1] + 2 * value[-1] if backward else query[-1] + value[-1]
        return 2 * math.prod(query[:-1]) * key[-2] * widths
    return 0
