"""The detections and scores of a held-out set, from the records of its samples."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ds_train.models.detection.scoring.post_processing import PostProcessing
from ds_train.models.detection.scoring.precision import score_classes
from ds_train.models.detection.scoring.segments import Segments
from ds_train.task import Conclusion, Record

log = logging.getLogger(__name__)


def results_json(detections: Mapping[str, Segments]) -> dict[str, Any]:
    return {"results": {video: each.to_json() for video, each in detections.items()}}


def by_video(
    records: Sequence[Record], processing: PostProcessing
) -> tuple[dict[str, Segments], dict[str, Segments]]:
    """The actions and the detections."""
    grouped = defaultdict(list)
    for record in records:
        grouped[record["video"]].append(record)
    truth, detections = {}, {}
    for video, own in grouped.items():
        parts = [Segments.of(*each["detections"]) for each in own]
        detections[video] = processing.pool(parts, windows=own[0]["windows"] > 0)
        # The first window has all the actions. Without it, the others have those that they show.
        longest_first = sorted((record["actions"][:2] for record in own), key=lambda part: -len(part[0]))
        actions = [((*times,), label) for part in longest_first for times, label in zip(*part, strict=True)]
        actions = list(dict.fromkeys(actions))
        truth[video] = Segments.of([times for times, _ in actions], [label for _, label in actions])
        if len(own) < own[0]["windows"]:  # With `max_samples`, what was never shown cannot be missed.
            starts, ends = np.sort([record["span"] for record in own], axis=0).T
            centres = truth[video].times.mean(axis=1)
            # A centre lies in some window if more have begun by then than have ended.
            truth[video] = truth[video][starts.searchsorted(centres, "right") > ends.searchsorted(centres)]
    return truth, detections


def scored(
    truth: Mapping[str, Segments],
    detections: Mapping[str, Segments],
    thresholds: Sequence[float],
    top_k: Sequence[int],
) -> Conclusion:
    if not (classes := score_classes(truth, detections, thresholds, top_k)):
        log.warning(
            "The samples that were scored hold no action, so there is no mAP. Raise evaluation.max_samples."
        )
        return Conclusion({})
    precision = np.mean([each.average_precision for each in classes.values()], axis=0)
    recall = np.mean([each.recall for each in classes.values()], axis=(0, 1))
    metrics = {"mAP": precision.mean()}
    metrics |= {f"mAP@{threshold:g}": value for threshold, value in zip(thresholds, precision, strict=True)}
    metrics |= {f"recall@{k}x": value for k, value in zip(top_k, recall, strict=True)}
    details = {
        label: {
            "actions": each.actions,
            "detections": each.detections,
            "AP": each.average_precision.tolist(),
            **{f"recall@{k}x": column.tolist() for k, column in zip(top_k, each.recall.T, strict=True)},
        }
        for label, each in classes.items()
    }
    return Conclusion(metrics, {"classes.json": {"tiou_thresholds": list(thresholds), "classes": details}})
