"""Average precision and recall, as ActivityNet's evaluator defines them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ds_train.models.detection.scoring.segments import Segments, overlaps

SAME_SECONDS = 1e-3


@dataclass(frozen=True)
class ClassScores:
    actions: int
    detections: int
    average_precision: np.ndarray
    """For each threshold."""
    recall: np.ndarray
    """(thresholds, top_k): the share found among the best k detections per action of each video."""


def distinct(truth: Segments) -> Segments:
    """Without what has no length, or repeats an earlier segment."""
    kept: list[int] = []
    for number, (times, label) in enumerate(zip(truth.times, truth.labels, strict=True)):
        close = (abs(truth.times[kept] - times) <= SAME_SECONDS).all(axis=1)
        if times[1] > times[0] and not (close & (truth.labels[kept] == label)).any():
            kept.append(number)
    return truth[kept]


def score_classes(
    truth: Mapping[str, Segments],
    detections: Mapping[str, Segments],
    thresholds: Sequence[float],
    top_k: Sequence[int] = (),
) -> dict[str, ClassScores]:
    """For each label of the ground truth. Of equal scores, the later detection ranks higher."""
    truth = {video: distinct(each) for video, each in truth.items()}
    labels, counts = np.unique(
        np.concatenate([[], *(each.labels for each in truth.values())]), return_counts=True
    )
    scores, hits = defaultdict(list), defaultdict(list)
    found = {label: np.zeros((len(thresholds), len(top_k))) for label in labels}
    for video, segments in detections.items():
        for label in found.keys() & set(segments.labels):
            own = segments[segments.labels == label]
            wanted = truth[video].times[truth[video].labels == label] if video in truth else own.times[:0]
            ranks = _best_first(own.scores)
            overlap = overlaps(own.times[ranks], wanted)
            scores[label].append(own.scores)
            hits[label].append(_matched(overlap, thresholds)[ranks.argsort()])
            for column, k in enumerate(top_k):
                reached = overlap[: k * len(wanted)].max(axis=0, initial=-1)
                found[label][:, column] += (reached[:, None] >= thresholds).sum(axis=0)
    result = {}
    for label, count in zip(labels.tolist(), counts.tolist(), strict=True):
        ranked = np.concatenate([np.zeros((0, len(thresholds))), *hits[label]])
        ranked = ranked[_best_first(np.concatenate([[], *scores[label]]))]
        precision = ranked.cumsum(axis=0) / np.arange(1, len(ranked) + 1)[:, None]
        best_later = np.maximum.accumulate(precision[::-1])[::-1]
        result[label] = ClassScores(
            count, len(ranked), (best_later * ranked).sum(axis=0) / count, found[label] / count
        )
    return result


def _best_first(scores: np.ndarray) -> np.ndarray:
    return scores.argsort(kind="stable")[::-1]


def _matched(overlap: np.ndarray, thresholds: Sequence[float]) -> np.ndarray:
    """(detections, thresholds): whether each, the best first, claims an action that none before it has."""
    hits = np.zeros((len(overlap), len(thresholds)), dtype=bool)
    if not (pairs := np.argwhere(overlap >= min(thresholds))).size:
        return hits
    values = overlap[pairs[:, 0], pairs[:, 1]]
    order = np.lexsort(
        (-pairs[:, 1], -values, pairs[:, 0])
    )  # Of equal overlaps, the later action goes first.
    for column, threshold in enumerate(thresholds):
        claimed: set[int] = set()
        latest = None
        for detection, action in pairs[order[values[order] >= threshold]].tolist():
            if detection != latest and action not in claimed:
                claimed.add(action)
                hits[latest := detection, column] = True
    return hits
