"""Defines `Segments`, which holds labelled actions or detections, and measures how segments overlap."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np


@dataclass(frozen=True)
class Segments:
    """N stretches of time in one video, each with a label and a score. Indexing selects some of them."""

    times: np.ndarray
    """The starts and ends (N, 2), in seconds or in a detector's time steps."""
    labels: np.ndarray
    """Names or class numbers."""
    scores: np.ndarray

    @classmethod
    def of(cls, times: Any, labels: Any, scores: Any = None) -> Self:
        """Build segments from lists, with names as labels. Scores default to 1."""
        times = np.asarray(times, dtype=np.float64).reshape(-1, 2)
        scores = np.ones(len(times)) if scores is None else np.asarray(scores, dtype=np.float64)
        return cls(times, np.asarray(labels, dtype=object), scores)

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        columns = zip(*((part.times, part.labels, part.scores) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, chosen: Any) -> Self:
        return type(self)(self.times[chosen], self.labels[chosen], self.scores[chosen])

    def rounded(self) -> Self:
        """Round times and scores as OpenTAD writes them.

        Detections are also scored after rounding, so that their file gives the logged mAP.
        """
        return type(self)(self.times.astype(float).round(2), self.labels, self.scores.astype(float).round(4))

    def to_lists(self) -> list[list[Any]]:
        """Return the times, labels and scores as plain lists, which `of` takes back."""
        return [self.times.tolist(), self.labels.tolist(), self.scores.tolist()]

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"segment": times, "label": label, "score": score}
            for times, label, score in zip(*self.to_lists(), strict=True)
        ]


def overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the intersection over union of segments (..., 2), whose other axes broadcast."""
    intersection = (np.minimum(a[..., 1], b[..., 1]) - np.maximum(a[..., 0], b[..., 0])).clip(0)
    return intersection / ((b[..., 1] - b[..., 0]) + (a[..., 1] - a[..., 0]) - intersection).clip(1e-8)


class Pairs(NamedTuple):
    """Pairs of segments from two arrays: the row in the first, the row in the second, and their overlap."""

    first: np.ndarray
    second: np.ndarray
    overlap: np.ndarray


def overlapping_pairs(a: np.ndarray, b: np.ndarray, min_overlap: float) -> Pairs:
    """Find the pairs from segments (N, 2) and (M, 2) that overlap by at least `min_overlap` (above 0).

    Such segments are near each other and alike in length. So `b` is grouped by the power of two of its
    lengths and sorted by start, and a segment of `a` is compared with only a short run of a few groups.
    """
    lengths, powers = a[:, 1] - a[:, 0], np.frexp(b[:, 1] - b[:, 0])[1]
    found = [Pairs(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for power in set(powers.tolist()):
        longest = 2.0**power  # The group's lengths are at least half of this. The bounds allow for rounding.
        group = np.flatnonzero(powers == power)
        group = group[b[group, 0].argsort()]
        long_enough = lengths >= 0.49 * longest * min_overlap
        alike = np.flatnonzero(long_enough & (lengths * min_overlap <= 1.01 * longest))
        starts = b[group, 0]
        begins = starts.searchsorted(a[alike, 0].astype(float) - longest)
        counts = starts.searchsorted(a[alike, 1]) - begins
        # Each segment of `a` is paired with the `counts` segments of the group from `begins` on.
        first = alike.repeat(counts)
        second = group[np.arange(len(first)) + (begins + counts - counts.cumsum()).repeat(counts)]
        overlap = overlaps(a[first], b[second])
        found.append(Pairs(*(column[overlap >= min_overlap] for column in (first, second, overlap))))
    return Pairs(*map(np.concatenate, zip(*found, strict=True)))
