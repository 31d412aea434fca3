"""Computes average precision and recall for each class, as ActivityNet's evaluator defines them.

A detection is a hit if it overlaps a labelled action of its class that no better detection has claimed.
Overlap is the intersection over union in time (tIoU), and must reach a threshold.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ds_train.models.detection.scoring.segments import Pairs, Segments, overlapping_pairs

SAME_SECONDS = 1e-3
"""Two segments of one class are duplicates if their starts and their ends are this close."""


@dataclass(frozen=True)
class ClassScores:
    """The scores of one class, with its numbers of labelled actions and of detections."""

    actions: int
    detections: int
    average_precision: np.ndarray
    """One value for each threshold."""
    recall: np.ndarray
    """(thresholds, top_k): the share of actions found. A video with n actions gets k * n detections."""


def without_duplicates(truth: Segments) -> Segments:
    """Return the segments without those that have no length or duplicate an earlier one."""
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
    """Score the detections for each class that occurs in `truth`. Both arguments are keyed by video.

    Of two detections with equal scores, the later one ranks higher.
    """
    truth = {video: without_duplicates(actions) for video, actions in truth.items()}
    all_labels = np.concatenate([[], *(actions.labels for actions in truth.values())])
    labels, counts = np.unique(all_labels, return_counts=True)
    scores, hits = defaultdict(list), defaultdict(list)
    recalled = {label: np.zeros((len(thresholds), len(top_k))) for label in labels}
    for video, segments in detections.items():
        actions = truth.get(video, segments[:0])
        action_rows = _rows_by_label(actions)
        for label, rows in _rows_by_label(segments).items():
            if label not in recalled:
                continue
            detected, targets = segments[rows], actions.times[action_rows.get(label, [])]
            ranks = _best_first(detected.scores)
            pairs = overlapping_pairs(detected.times[ranks], targets, min(thresholds))
            scores[label].append(detected.scores)
            hits[label].append(_find_hits(pairs, len(detected), thresholds)[ranks.argsort()])
            for column, k in enumerate(top_k):
                best_overlap, among_best = np.zeros(len(targets)), pairs.first < k * len(targets)
                np.maximum.at(best_overlap, pairs.second[among_best], pairs.overlap[among_best])
                recalled[label][:, column] += (best_overlap[:, None] >= thresholds).sum(axis=0)
    result = {}
    for label, count in zip(labels.tolist(), counts.tolist(), strict=True):
        ranked_hits = np.concatenate([np.zeros((0, len(thresholds))), *hits[label]])
        ranked_hits = ranked_hits[_best_first(np.concatenate([[], *scores[label]]))]
        precision = ranked_hits.cumsum(axis=0) / np.arange(1, len(ranked_hits) + 1)[:, None]
        # The interpolated precision at a rank is the best precision at that or any later rank.
        interpolated = np.maximum.accumulate(precision[::-1])[::-1]
        average_precision = (interpolated * ranked_hits).sum(axis=0) / count
        result[label] = ClassScores(count, len(ranked_hits), average_precision, recalled[label] / count)
    return result


def _rows_by_label(segments: Segments) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, label in enumerate(segments.labels.tolist()):
        rows[label].append(row)
    return rows


def _best_first(scores: np.ndarray) -> np.ndarray:
    return scores.argsort(kind="stable")[::-1]


def _find_hits(pairs: Pairs, detections: int, thresholds: Sequence[float]) -> np.ndarray:
    """Return (detections, thresholds): whether each detection is a hit.

    `pairs` joins detections, numbered from the best on, with the actions that they overlap. Each detection in
    turn claims the unclaimed action that it overlaps most.
    """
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
