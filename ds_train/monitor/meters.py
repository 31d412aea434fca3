"""Accumulates the losses and the throughput of the steps between two lines of metrics.jsonl."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from ds_train.task import Metrics

Item = TypeVar("Item")


class Averages:
    """Weighted means of training metrics, over all micro-batches of all ranks.

    `add` keeps values on their device, `reduce_over_ranks` sums them, and `take` returns the means.
    `totals` and `latest` are saved in checkpoints, so that a resumed run reports the same means.
    """

    def __init__(self, totals: dict[str, list[float]], latest: Metrics) -> None:
        self.pending: dict[str, list[tuple[Tensor, float]]] = defaultdict(list)
        """This rank's values that are not in `totals` yet, each with its weight."""
        self.totals = dict(totals)
        """The weighted sum and the total weight of each value, over all ranks."""
        self.latest = dict(latest)
        """The values that are reported without averaging, such as the learning rate."""

    def add(self, prefix: str, values: Mapping[str, Tensor], weight: float = 1) -> None:
        """Add this rank's scalars to the means. With a weight of zero they are ignored."""
        for name, value in values.items() if weight else ():
            self.pending[prefix + name].append((value.reshape(()), weight))

    def set_latest(self, prefix: str, **values: float) -> None:
        """Record values that are the same on all ranks, and of which only the latest is reported."""
        self.latest |= {prefix + name: value for name, value in values.items()}

    def count(self, name: str, more: int) -> None:
        """Add to a counter that is the same on all ranks."""
        self.latest[name] = self.latest.get(name, 0) + more

    def reduce_over_ranks(self, gather: Callable[[Any], list[Any]]) -> None:
        """Move every rank's pending values into `totals`. All ranks must call this together."""
        local_sums = {name: _weighted_sum(entries) for name, entries in self.pending.items()}
        self.pending.clear()
        for rank_sums in gather(local_sums):
            for name, (total, count) in rank_sums.items():
                before = self.totals.get(name, [0.0, 0])
                self.totals[name] = [before[0] + total, before[1] + count]

    def take(self) -> Metrics:
        """Return the pooled means and the latest values, and start a new interval."""
        metrics = {name: total / count for name, (total, count) in self.totals.items()} | self.latest
        self.totals, self.latest = {}, {}
        return metrics


def _weighted_sum(entries: list[tuple[Tensor, float]]) -> tuple[Tensor, float]:
    """Return the sum of value times weight, and the sum of the weights."""
    device = next((value.device for value, _ in entries if not value.is_cpu), "cpu")
    values = torch.stack([value.to(device) for value, _ in entries]).double()
    weights = [weight for _, weight in entries]
    return (values * values.new_tensor(weights)).sum(), sum(weights)


class ThroughputMeter:
    """Measures one rank's throughput in the training steps alone, without evaluation and saving."""

    def __init__(self) -> None:
        self.samples, self.seconds, self.waited = 0, 0.0, 0.0

    @contextmanager
    def training(self, samples: int) -> Iterator[None]:
        """Count the time inside as training on this many samples."""
        start = time.perf_counter()
        yield
        self.samples += samples
        self.seconds += time.perf_counter() - start

    def waiting_for(self, items: Iterator[Item]) -> Iterator[Item]:
        """Yield the items, and count the time that each takes to arrive as waiting for data."""
        start = time.perf_counter()
        for item in items:
            self.waited += time.perf_counter() - start
            yield item
            start = time.perf_counter()

    def take(self, flops: int | None) -> Metrics:
        """Return this rank's figures since the last call, and start a new interval."""
        metrics = {}
        if self.samples:
            metrics = {"samples_per_s": self.samples / self.seconds, "data_wait_s": self.waited}
            if flops is not None:
                metrics["tflops"] = flops / self.seconds / 1e12
        self.samples, self.seconds, self.waited = 0, 0.0, 0.0
        return metrics

    @staticmethod
    def combined(ranks: list[Metrics], peak_tflops: float | None) -> Metrics:
        """Reduce the figures of all ranks to the job's `perf/` metrics.

        The throughput is the slowest rank's, TFLOP/s is the mean, and waiting time and memory are the
        maximum.
        """
        reduce: dict[str, Callable[[list[float]], float]] = {"samples_per_s": min, "tflops": statistics.fmean}
        metrics = {
            f"perf/{name}": reduce.get(name, max)([rank[name] for rank in ranks])
            for name in ranks[0]
            if all(name in rank for rank in ranks)
        }
        if peak_tflops and "perf/tflops" in metrics:
            metrics["perf/utilisation"] = metrics["perf/tflops"] / peak_tflops
        return metrics
