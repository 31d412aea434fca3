"""Times NMS and mAP for a validation set of ActivityNet's size, on one core.

    python benchmarks/detection.py

The candidates are noisy copies of random actions. They take the same steps as in training: NMS with voting,
a classifier's best two classes, the JSON in which records pass between ranks, and mAP at ten thresholds.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from ds_train.models.detection.data.cutting import Clock, Excerpt
from ds_train.models.detection.networks.heads import Predictions
from ds_train.models.detection.scoring import report
from ds_train.models.detection.scoring.classifiers import Classifier
from ds_train.models.detection.scoring.nms import NMS
from ds_train.models.detection.scoring.post_processing import PostProcessing
from ds_train.models.detection.scoring.segments import Segments

STEPS = 192
CLASSES = [f"class {number}" for number in range(200)]
THRESHOLDS = np.linspace(0.5, 0.95, 10).round(2).tolist()


def random_video(
    name: str, candidates: int, random: np.random.Generator
) -> tuple[Excerpt, Predictions, list[float]]:
    """Return one video's true actions, a model's noisy predictions, and a classifier's scores."""
    times, label = (
        np.sort(random.uniform(0, STEPS, (random.integers(1, 3), 2))),
        random.integers(len(CLASSES)),
    )
    guesses = np.sort(
        times[random.integers(len(times), size=candidates)] + random.normal(0, 12, (candidates, 2))
    )
    points = torch.tensor([[0.0, 0, 0, 1]]).repeat(candidates, 1)
    distances = torch.tensor(guesses * [-1, 1], dtype=torch.float32)[None, :, None]
    logits = torch.tensor(random.normal(size=(1, candidates, 1)), dtype=torch.float32)
    class_scores = random.uniform(0, 0.5, len(CLASSES))
    class_scores[label] += 0.4
    actions = Segments.of(times, [CLASSES[label]] * len(times))
    predictions = Predictions(logits, distances, points, torch.ones(1, candidates, dtype=torch.bool))
    return Excerpt(name, STEPS, Clock(0, 1), (0, STEPS), 0, actions), predictions, class_scores.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--videos", type=int, default=4728)
    parser.add_argument("--candidates", type=int, default=200)
    arguments, random = parser.parse_args(), np.random.default_rng(0)
    torch.set_num_threads(1)
    videos = [random_video(f"v{number}", arguments.candidates, random) for number in range(arguments.videos)]
    with tempfile.TemporaryDirectory() as folder:
        results = {excerpt.video: scores for excerpt, _, scores in videos}
        (path := Path(folder, "classifier.json")).write_text(
            json.dumps({"class": CLASSES, "results": results})
        )
        nms = NMS(sigma=0.75, multiclass=False, voting_thresh=0.9, min_score=0.001)
        processing = PostProcessing(nms, external_cls=Classifier("CUHKANETClassifier", path, topk=2))
        began = time.process_time()
        records = [
            dict(
                video=excerpt.video,
                windows=0,
                actions=excerpt.actions.to_lists(),
                detections=processing.detect(predictions, [excerpt], ["action"])[0].to_lists(),
            )
            for excerpt, predictions, _ in videos
        ]
    nms_ended = time.process_time()
    truth, detections = report.by_video(json.loads(json.dumps(records)), processing)
    score = report.score_detections(truth, detections, THRESHOLDS, top_k=[1, 5]).metrics["mAP"]
    ended = time.process_time()
    print(f"NMS and fusion {nms_ended - began:.1f} s, mAP {ended - nms_ended:.1f} s, of CPU time.")
    print(f"{sum(map(len, detections.values())):,} detections in {len(videos):,} videos score {score:.3f}.")


if __name__ == "__main__":
    main()
