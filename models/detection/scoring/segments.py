"""Labelled stretches of one video."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np


@dataclass(frozen=True)
class Segments:
    times: np.ndarray
    """(N, 2)"""
    labels: np.ndarray
    """Names or class numbers."""
    scores: np.ndarray

    @classmethod
    def of(cls, times: Any, labels: Any, scores: Any = None) -> Self:
        """From lists, with labels that are names. Without scores they are certain."""
        times = np.asarray(times, dtype=np.float64).reshape(-1, 2)
        scores = np.ones(len(times)) if scores is None else np.asarray(scores, dtype=np.float64)
        return cls(times, np.asarray(labels, dtype=object), scores)

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        return cls(
            *map(
                np.concatenate, zip(*((each.times, each.labels, each.scores) for each in parts), strict=True)
            )
        )

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, chosen: Any) -> Self:
        return type(self)(self.times[chosen], self.labels[chosen], self.scores[chosen])

    def rounded(self) -> Self:
        """As OpenTAD writes them. They are scored that way too, so that a file gives the logged mAP."""
        return type(self)(self.times.astype(float).round(2), self.labels, self.scores.astype(float).round(4))

    def to_lists(self) -> list[list[Any]]:
        return [self.times.tolist(), self.labels.tolist(), self.scores.tolist()]

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"segment": times, "label": label, "score": score}
            for times, label, score in zip(*self.to_lists(), strict=True)
        ]


def overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the intersection over union of segments (..., 2), whose other axes broadcast."""
    common = (np.minimum(a[..., 1], b[..., 1]) - np.maximum(a[..., 0], b[..., 0])).clip(0)
    return common / ((b[..., 1] - b[..., 0]) + (a[..., 1] - a[..., 0]) - common).clip(1e-8)


class Pairs(NamedTuple):
    """For each pair its row in the first array of segments, its row in the second, and their overlap."""

    first: np.ndarray
    second: np.ndarray
    overlap: np.ndarray


def overlapping_pairs(a: np.ndarray, b: np.ndarray, least: float) -> Pairs:
    """Find the pairs from (N, 2) and (M, 2) whose overlap is at least `least`, which is above 0.

    Such segments are near each other and alike in length. So `b` is grouped by the power of two of its
    lengths and sorted by start, and a segment of `a` meets only a short run of a few groups.
    """
    lengths, powers = a[:, 1] - a[:, 0], np.frexp(b[:, 1] - b[:, 0])[1]
    found = [Pairs(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for power in set(powers.tolist()):
        longest = 2.0**power  # The group's lengths are at least half of this. The bounds allow for rounding.
        group = np.flatnonzero(powers == power)
        group = group[b[group, 0].argsort()]
        alike = np.flatnonzero((lengths >= 0.49 * longest * least) & (lengths * least <= 1.01 * longest))
        starts = b[group, 0]
        begins = starts.searchsorted(a[alike, 0].astype(float) - longest)
        counts = starts.searchsorted(a[alike, 1]) - begins
        first = alike.repeat(counts)
        second = group[np.arange(len(first)) + (begins + counts - counts.cumsum()).repeat(counts)]
        overlap = overlaps(a[first], b[second])
        found.append(Pairs(*(column[overlap >= least] for column in (first, second, overlap))))
    return Pairs(*map(np.concatenate, zip(*found, strict=True)))
