"""A sample's predictions as detections, and a video's samples as one list."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from ds_train.models.detection.data.cutting import Excerpt
from ds_train.models.detection.networks.heads import Predictions
from ds_train.models.detection.scoring.classifiers import Classifier
from ds_train.models.detection.scoring.nms import Suppression
from ds_train.models.detection.scoring.segments import Segments


@dataclass(frozen=True)
class PostProcessing:
    nms: Suppression = Suppression()
    pre_nms_thresh: NonNegativeFloat = 0.001
    pre_nms_topk: PositiveInt = 2000
    external_cls: Classifier | None = None
    save_dict: bool = True

    def detect(
        self, predictions: Predictions, excerpts: Sequence[Excerpt], classes: Sequence[str]
    ) -> list[Segments]:
        samples = zip(predictions.segments, predictions.scores, predictions.mask, excerpts, strict=True)
        return [
            self._detect(segments[real], scores[real], each, classes)
            for segments, scores, real, each in samples
        ]

    def _detect(self, segments: Tensor, scores: Tensor, excerpt: Excerpt, classes: Sequence[str]) -> Segments:
        """From one sample's real points: `segments` (P, K, 2) in steps, and `scores` (P, K)."""
        found = self._candidates(segments, scores)
        if not excerpt.windows:
            found = self.nms(found)
        times = excerpt.clock.seconds(found.times.astype(float)).clip(0, excerpt.duration)
        named = Segments(times, np.array(classes, dtype=object)[found.labels], found.scores)
        fused = self.external_cls.fused(excerpt.video, named) if self.external_cls else None
        return (named if fused is None else fused).rounded()

    def _candidates(self, segments: Tensor, scores: Tensor) -> Segments:
        usable = scores.isfinite() & segments.isfinite().all(dim=2)
        many = scores.shape[1] > 1
        point, label = (usable & (scores > self.pre_nms_thresh) if many else usable).nonzero().T
        best = scores[point, label].argsort(descending=True, stable=True)[
            : self.pre_nms_topk if many else None
        ]
        point, label = point[best], label[best]
        return Segments(
            *(each.cpu().numpy() for each in (segments[point, label], label, scores[point, label]))
        )

    def pool(self, parts: Sequence[Segments], *, windows: bool) -> Segments:
        return self.nms(Segments.joined(parts)).rounded() if windows else Segments.joined(parts)
