"""Build small labelled data sets for action detection."""

import json

import numpy as np

from ds_train.models.detection.data.datasets import ActionFeatures
from ds_train.models.detection.scoring.segments import Segments


def from_json(entries):
    return Segments.of(*([entry[key] for entry in entries] for key in ("segment", "label", "score")))


def entry(*actions, subset="training", duration=40.0, frame=400):
    annotations = [{"segment": [start, end], "label": label} for start, end, label in actions]
    return {"subset": subset, "duration": duration, "frame": frame, "annotations": annotations}


def write_set(folder, database, stride=4, channels=2):
    """Write features and labels to `folder`, and return the data set arguments that read them.

    Every channel of a feature row holds the row's number.
    """
    (folder / "features").mkdir(exist_ok=True)
    for name, video in database.items():
        rows = np.arange((video.get("frame") or 400) // stride, dtype=np.float32)
        np.save(folder / "features" / f"{name}.npy", np.tile(rows[:, None], channels))
    (folder / "labels.json").write_text(json.dumps({"database": database}))
    return dict(ann_file=folder / "labels.json", data_path=folder / "features", feature_stride=stride)


def feature_set(folder, database, **settings):
    return ActionFeatures(**write_set(folder, database) | settings)
