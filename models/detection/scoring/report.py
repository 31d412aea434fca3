"""Joins the evaluation records of a held-out set by video, and reports its detections, mAP and recall.

A detection is a temporal segment of a video, with a class and a score. mAP is the mean average precision
over the classes, at a threshold of tIoU: the intersection over union in time of a detection and an action.
"""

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
    """Return the detections of each video in the layout of OpenTAD's result_detection.json."""
    return {"results": {video: segments.to_json() for video, segments in detections.items()}}


def by_video(
    records: Sequence[Record], processing: PostProcessing
) -> tuple[dict[str, Segments], dict[str, Segments]]:
    """Return the labelled actions and the detections of each video, from the records of its samples.

    A video that was cut into sliding windows has one record for each window. A record has its window's
    "span" and "detections", the labelled "actions" as (times, labels, ...), and the video's number of
    "windows", which is 0 if the video is one sample.
    """
    grouped = defaultdict(list)
    for record in records:
        grouped[record["video"]].append(record)
    truth, detections = {}, {}
    for video, samples in grouped.items():
        parts = [Segments.of(*record["detections"]) for record in samples]
        detections[video] = processing.pool(parts, from_windows=samples[0]["windows"] > 0)
        # The first window's record lists all of the video's actions, and each other record those of its own
        # window. Starting with the fullest list keeps the actions in their order.
        fullest_first = sorted((record["actions"][:2] for record in samples), key=lambda part: -len(part[0]))
        actions = [((*times,), label) for part in fullest_first for times, label in zip(*part, strict=True)]
        actions = list(dict.fromkeys(actions))
        truth[video] = Segments.of([times for times, _ in actions], [label for _, label in actions])
        # `evaluation.max_samples` may skip windows. An action in no evaluated window is not missed.
        if len(samples) < samples[0]["windows"]:
            starts, ends = np.sort([record["span"] for record in samples], axis=0).T
            centres = truth[video].times.mean(axis=1)
            # A centre lies in some window if more have begun by then than have ended.
            truth[video] = truth[video][starts.searchsorted(centres, "right") > ends.searchsorted(centres)]
    return truth, detections


def score_detections(
    truth: Mapping[str, Segments],
    detections: Mapping[str, Segments],
    thresholds: Sequence[float],
    top_k: Sequence[int],
) -> Conclusion:
    """Return mAP and recall as metrics, and the scores of each class as the document classes.json.

    `thresholds` are of temporal IoU. For each k of `top_k`, recall counts the best k detections for each
    labelled action.
    """
    if not (classes := score_classes(truth, detections, thresholds, top_k)):
        log.warning("The evaluated samples hold no action, so there is no mAP. Raise evaluation.max_samples.")
        return Conclusion({})
    precision = np.mean([scores.average_precision for scores in classes.values()], axis=0)
    recall = np.mean([scores.recall for scores in classes.values()], axis=(0, 1))  # Over classes and tIoUs.
    metrics = {"mAP": precision.mean()}
    metrics |= {f"mAP@{threshold:g}": value for threshold, value in zip(thresholds, precision, strict=True)}
    metrics |= {f"recall@{k}x": value for k, value in zip(top_k, recall, strict=True)}
    details = {
        label: {
            "actions": scores.actions,
            "detections": scores.detections,
            "AP": scores.average_precision.tolist(),
            **{f"recall@{k}x": column.tolist() for k, column in zip(top_k, scores.recall.T, strict=True)},
        }
        for label, scores in classes.items()
    }
    return Conclusion(metrics, {"classes.json": {"tiou_thresholds": list(thresholds), "classes": details}})
