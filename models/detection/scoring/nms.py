"""Removes duplicate detections by non-maximum suppression (NMS), in NumPy.

NMS keeps the segment with the best score, suppresses those that overlap it, and repeats. Hard NMS removes the
suppressed segments, and soft NMS only lowers their scores.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from ds_train.models.detection.scoring.segments import Segments, overlaps

REMOVED = -1.0
"""The score that marks a segment as already kept or removed."""
VOTES_AT_ONCE = 2**16
"""Voting compares about this many pairs of segments at a time, which bounds its memory."""


@dataclass(frozen=True)
class NMS:
    """The config section `nms`, which applies itself to segments when called. The keys are OpenTAD's.

    Soft NMS has four methods. From an overlap of `iou_threshold` on, 0 sets a score to zero and 1 lowers it
    linearly. 2 lowers it by a Gaussian of the overlap, which `sigma` widens. 3 is like 2, but spares overlaps
    below `t1 + t2 * length` of the kept segment. With `multiclass`, only segments of one class suppress each
    other. Without it, a `voting_thresh` above 0 turns on voting: see `_refine_by_voting`.
    """

    use_soft_nms: bool = True
    method: Literal[0, 1, 2, 3] = 2
    sigma: PositiveFloat = 0.5
    iou_threshold: NonNegativeFloat = 0.0
    min_score: NonNegativeFloat = 0.0
    max_seg_num: PositiveInt = 100
    multiclass: bool = True
    voting_thresh: NonNegativeFloat = 0.0
    t1: float = 0.0
    t2: float = 0.0

    def __call__(self, candidates: Segments) -> Segments:
        """Return at most `max_seg_num` segments, the best first.

        One loop serves all classes, so it can end as soon as it has that many.
        """
        times, scores = candidates.times.astype(np.float32), candidates.scores.astype(np.float32)
        pool = candidates = Segments(times, candidates.labels, scores)
        if not self.use_soft_nms and self.min_score > 0:
            pool = pool[pool.scores > self.min_score]
        groups = np.unique(pool.labels, return_inverse=True)[1] if self.multiclass else np.zeros(len(pool))
        # Sorting by class makes the segments that can suppress each other one slice, `first` to `last`.
        order = groups.argsort(kind="stable")
        pool, groups = pool[order], groups[order]
        first, last = groups.searchsorted(groups).tolist(), groups.searchsorted(groups, "right").tolist()
        starts, ends = pool.times.T.copy()
        lengths, scores = ends - starts + np.float32(1e-6), pool.scores.copy()
        picks, kept_scores = [], []
        for _ in range(min(self.max_seg_num, len(pool))):
            if scores[pick := int(scores.argmax())] == REMOVED:
                break
            picks.append(pick)
            kept_scores.append(scores[pick])
            scores[pick] = REMOVED
            group = slice(first[pick], last[pick])
            shared = np.minimum(ends[group], ends[pick]) - np.maximum(starts[group], starts[pick])
            intersection = np.maximum(shared, 0)
            overlap = intersection / (lengths[group] + lengths[pick] - intersection)
            scores[group] = self._suppress(scores[group], overlap, lengths[pick])
        kept = Segments(pool.times[picks], pool.labels[picks], np.array(kept_scores, dtype=np.float32))
        if self.voting_thresh and not self.multiclass:
            return self._refine_by_voting(kept, candidates)
        return kept

    def _suppress(self, scores: np.ndarray, overlap: np.ndarray, length: float) -> np.ndarray:
        """Return the new scores of segments that have this `overlap` with a kept segment of this `length`."""
        if not self.use_soft_nms:
            return np.where(overlap >= self.iou_threshold, REMOVED, scores)
        if self.method < 2:
            weights = np.where(overlap >= self.iou_threshold, self.method * (1 - overlap), 1)
        else:
            weights = np.exp(overlap * overlap / -self.sigma)
        if self.method == 3:
            weights[overlap < self.t1 + self.t2 * length] = 1
        lowered = scores * weights
        return np.where((lowered < self.min_score) | (scores == REMOVED), REMOVED, lowered)

    def _refine_by_voting(self, kept: Segments, voters: Segments) -> Segments:
        """Move each kept segment to the mean of the voters that overlap it by at least `voting_thresh`.

        The mean is weighted by the voters' scores.
        """
        times, rows = kept.times.copy(), max(1, VOTES_AT_ONCE // max(1, len(voters)))
        # Each block is a view of `times`, and is updated in place.
        for block in np.split(times, range(rows, len(times), rows)):
            votes = (overlaps(block[:, None], voters.times) >= self.voting_thresh) * voters.scores
            total = votes.sum(axis=1, keepdims=True)
            # A segment without length overlaps nothing, not even itself.
            np.divide(votes @ voters.times, total, out=block, where=total > 0)
        return Segments(times, kept.labels, kept.scores)
