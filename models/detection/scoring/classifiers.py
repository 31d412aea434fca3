"""Labels the segments of a class-agnostic detector with the stored scores of a video-level classifier.

Such a detector finds when something happens, but not what. A separate classifier has scored each whole video
for every class, and the video's best classes are given to all its segments.
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from ds_train.errors import UserError
from ds_train.models.detection.scoring.segments import Segments
from ds_train.storage.json_text import parse_json

THUMOS_IN_UCF101 = {
    **{"BaseballPitch": 7, "BasketballDunk": 9, "Billiards": 12, "CleanAndJerk": 21, "CliffDiving": 22},
    **{"CricketBowling": 23, "CricketShot": 24, "Diving": 26, "FrisbeeCatch": 31, "GolfSwing": 33},
    **{"HammerThrow": 36, "HighJump": 40, "JavelinThrow": 45, "LongJump": 51, "PoleVault": 68},
    **{"Shotput": 79, "SoccerPenalty": 85, "TennisSwing": 92, "ThrowDiscus": 93, "VolleyballSpiking": 97},
}
"""The number, counted from 1, of each THUMOS-14 class among the classes of UCF-101."""


@dataclass(frozen=True)
class Classifier:
    """The config section `external_cls`: a file of class scores for each video.

    `type` is OpenTAD's name for the file's format and for the way in which scores are combined.
    `PseudoClassifier` has no file, and gives every video the class `pseudo_label`. The file is read when it
    is first needed, so that a model loads without it.
    """

    type: Literal[
        "CUHKANETClassifier",
        "StandardClassifier",
        "TCANetHACSClassifier",
        "UntrimmedNetTHUMOSClassifier",
        "PseudoClassifier",
    ]
    path: Path | None = None
    topk: PositiveInt = 1
    apply_softmax: bool = False
    pseudo_label: str | None = None

    def __post_init__(self) -> None:
        needed = "pseudo_label" if self.type == "PseudoClassifier" else "path"
        if getattr(self, needed) is None:
            raise UserError(f"task.post_processing.external_cls: {self.type} needs `{needed}`.")

    def class_scores(self, video: str) -> tuple[list[str], np.ndarray] | None:
        """Return the names of all classes and a video's score for each, or None if the file lacks it."""
        if self.type == "PseudoClassifier" or self.path is None:
            return [str(self.pseudo_label)], np.ones(1)
        if self.type == "UntrimmedNetTHUMOSClassifier":
            # The last four digits of a video's name give its row, counted from 1.
            matrix, digits = _read_matrix(self.path), re.search(r"\d{4}$", video)
            row = int(digits[0]) - 1 if digits else -1
            return (list(THUMOS_IN_UCF101), matrix[row]) if 0 <= row < len(matrix) else None
        names, results = _read_json(self.path)
        if (scores := results.get(video)) is None:
            return None
        if self.apply_softmax or self.type == "TCANetHACSClassifier":
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
        return names, scores

    def label_segments(self, video: str, segments: Segments) -> Segments | None:
        """Repeat the segments for each of the video's `topk` classes, with both scores combined.

        Return None if the file lacks the video.
        """
        if (classes := self.class_scores(video)) is None:
            return None
        names, weights = classes
        parts = []
        for number in weights.argsort(kind="stable")[::-1][: self.topk]:
            scores = segments.scores * weights[number] * (2 if self.type == "TCANetHACSClassifier" else 1)
            scores = np.sqrt(scores.clip(0)) if self.type == "StandardClassifier" else scores
            parts.append(Segments.of(segments.times, [names[number]] * len(segments), scores))
        return Segments.joined(parts)


@functools.cache
def _read_json(path: Path) -> tuple[list[str], dict[str, np.ndarray]]:
    """Return the class names in a JSON file, and each video's scores."""
    try:
        content = parse_json(path.read_bytes())
    except OSError as error:
        raise UserError(f"external_cls: {path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"external_cls: {path} must be JSON, and is not: {error}.") from None
    try:
        names = [str(name) for name in content["class" if "class" in content else "classes"]]
        rows = content["results"].items()
        scores = {video: np.asarray_chkfinite(row, dtype=float).reshape(len(names)) for video, row in rows}
        return names, scores
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(
            f"external_cls: {path} must be JSON with the names under `class`, and under `results` a score "
            "for each of them for every video."
        ) from None


@functools.cache
def _read_matrix(path: Path) -> np.ndarray:
    """Read a NumPy matrix of UCF-101 scores with a row for each video, and keep THUMOS-14's columns."""
    try:
        return np.asarray_chkfinite(np.load(path)[:, [number - 1 for number in THUMOS_IN_UCF101.values()]])
    except OSError as error:
        raise UserError(f"external_cls: {path} cannot be read: {error.strerror}.") from None
    except (EOFError, LookupError, TypeError, ValueError):
        raise UserError(f"external_cls: {path} must be a NumPy matrix with UCF-101's 101 columns.") from None
