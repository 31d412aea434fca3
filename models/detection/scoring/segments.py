"""Labelled stretches of one video."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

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
    """Intersection over union of each of (N, 2) with each of (M, 2): (N, M)."""
    common = (np.minimum(a[:, 1:], b[:, 1]) - np.maximum(a[:, :1], b[:, 0])).clip(0)
    return common / ((b[:, 1] - b[:, 0]) + (a[:, 1:] - a[:, :1]) - common).clip(1e-8)
