"""Average precision and recall, as ActivityNet's evaluator defines them."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ds_train.models.detection.scoring.segments import Pairs, Segments, overlapping_pairs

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
    # On a grid of starts and ends, a repeat lies in the same cell or in one beside it.
    cells: dict[tuple[object, float, float], list[tuple[float, float]]] = defaultdict(list)
    for number, ((start, end), label) in enumerate(zip(truth.times.tolist(), truth.labels, strict=True)):
        row, column = start // (2 * SAME_SECONDS), end // (2 * SAME_SECONDS)
        around = itertools.product([label], (row - 1, row, row + 1), (column - 1, column, column + 1))
        near = (times for cell in around if cell in cells for times in cells[cell])
        if end > start and not any(max(abs(a - start), abs(b - end)) <= SAME_SECONDS for a, b in near):
            kept.append(number)
            cells[label, row, column].append((start, end))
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
        actions = truth.get(video, segments[:0])
        action_rows = _rows_by_label(actions)
        for label, rows in _rows_by_label(segments).items():
            if label not in found:
                continue
            own, wanted = segments[rows], actions.times[action_rows.get(label, [])]
            ranks = _best_first(own.scores)
            pairs = overlapping_pairs(own.times[ranks], wanted, min(thresholds))
            scores[label].append(own.scores)
            hits[label].append(_matched(pairs, len(own), thresholds)[ranks.argsort()])
            for column, k in enumerate(top_k):
                reached, among_best = np.zeros(len(wanted)), pairs.first < k * len(wanted)
                np.maximum.at(reached, pairs.second[among_best], pairs.overlap[among_best])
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


def _rows_by_label(segments: Segments) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, label in enumerate(segments.labels.tolist()):
        rows[label].append(row)
    return rows


def _best_first(scores: np.ndarray) -> np.ndarray:
    return scores.argsort(kind="stable")[::-1]


def _matched(pairs: Pairs, detections: int, thresholds: Sequence[float]) -> np.ndarray:
    """(detections, thresholds): whether each, the best first, claims an action that none before it has."""
    hits = np.zeros((detections, len(thresholds)), dtype=bool)
    # Of equal overlaps, the later action goes first.
    order = np.lexsort((-pairs.second, -pairs.overlap, pairs.first))
    ranked, values = np.stack([pairs.first, pairs.second], axis=1)[order], pairs.overlap[order]
    for column, threshold in enumerate(thresholds if len(order) else []):
        claimed: set[int] = set()
        latest = None
        for detection, action in ranked[values >= threshold].tolist():
            if detection != latest and action not in claimed:
                claimed.add(action)
                hits[latest := detection, column] = True
    return hits
