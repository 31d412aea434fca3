"""Non-maximum suppression, soft and hard, in NumPy."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from ds_train.models.detection.scoring.segments import Segments, overlaps

GONE = -1.0
VOTES_AT_ONCE = 2**16


@dataclass(frozen=True)
class Suppression:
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
        """The best first. One loop serves all classes, and so ends as soon as it has `max_seg_num`."""
        candidates = Segments(
            candidates.times.astype(np.float32), candidates.labels, candidates.scores.astype(np.float32)
        )
        pool = candidates
        if not self.use_soft_nms and self.min_score > 0:
            pool = pool[pool.scores > self.min_score]
        groups = np.unique(pool.labels, return_inverse=True)[1] if self.multiclass else np.zeros(len(pool))
        order = groups.argsort(kind="stable")
        pool, groups = pool[order], groups[order]
        first, last = groups.searchsorted(groups).tolist(), groups.searchsorted(groups, "right").tolist()
        starts, ends = pool.times.T.copy()
        lengths, scores = ends - starts + np.float32(1e-6), pool.scores.copy()
        picks, final = [], []
        for _ in range(min(self.max_seg_num, len(pool))):
            if scores[pick := int(scores.argmax())] == GONE:
                break
            picks.append(pick)
            final.append(scores[pick])
            scores[pick] = GONE
            rivals = slice(first[pick], last[pick])
            common = np.maximum(
                np.minimum(ends[rivals], ends[pick]) - np.maximum(starts[rivals], starts[pick]), 0
            )
            overlap = common / (lengths[rivals] + lengths[pick] - common)
            scores[rivals] = self._lowered(scores[rivals], overlap, lengths[pick])
        kept = Segments(pool.times[picks], pool.labels[picks], np.array(final, dtype=np.float32))
        return self._voted(kept, candidates) if self.voting_thresh and not self.multiclass else kept

    def _lowered(self, scores: np.ndarray, overlap: np.ndarray, length: float) -> np.ndarray:
        if not self.use_soft_nms:
            return np.where(overlap >= self.iou_threshold, GONE, scores)
        if self.method < 2:
            weights = np.where(overlap >= self.iou_threshold, self.method * (1 - overlap), 1)
        else:
            weights = np.exp(overlap * overlap / -self.sigma)
        if self.method == 3:
            weights[overlap < self.t1 + self.t2 * length] = 1
        lowered = scores * weights
        return np.where((lowered < self.min_score) | (scores == GONE), GONE, lowered)

    def _voted(self, kept: Segments, voters: Segments) -> Segments:
        times, rows = kept.times.copy(), max(1, VOTES_AT_ONCE // max(1, len(voters)))
        for block in np.split(times, range(rows, len(times), rows)):  # Views, which are moved in place.
            votes = (overlaps(block[:, None], voters.times) >= self.voting_thresh) * voters.scores
            total = votes.sum(axis=1, keepdims=True)
            # A segment without length overlaps nothing, not even itself.
            np.divide(votes @ voters.times, total, out=block, where=total > 0)
        return Segments(times, kept.labels, kept.scores)
