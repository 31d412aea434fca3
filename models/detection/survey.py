"""Checks, before a run starts, that its data sets fit its model and each other."""

import dataclasses
import logging
import statistics
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ds_train.errors import UserError, first_few
from ds_train.models.detection.data.labelled_set import ANY_ACTION, LabelledSet
from ds_train.models.detection.networks.detector import Detector
from ds_train.models.detection.scoring.classifiers import Classifier

log = logging.getLogger(__name__)


def check_inputs(model: Detector, inputs: Tensor) -> None:
    if (model.backbone is None) != (inputs.ndim == 3):
        given, wanted = (
            ("frames", "ActionFeatures") if model.backbone is None else ("features", "ActionVideos")
        )
        raise UserError(
            f"it gives {given}, and the model has {'a' if model.backbone else 'no'} backbone. Use {wanted}."
        )
    if model.backbone is None:
        if (channels := getattr(model.projection, "in_channels", inputs.shape[1])) != inputs.shape[1]:
            raise UserError(
                f"the features have {inputs.shape[1]} channels, and task.model.projection.in_channels is "
                f"{channels}. Files hold (steps, channels)."
            )
        return
    if (frames := getattr(model.backbone, "total_frames", None)) not in (None, inputs.shape[1]):
        raise UserError(
            f"a sample has {inputs.shape[1]} frames, and the backbone's total_frames is {frames}. That "
            "must be frames_per_step times window_size, trunc_len or resize_length."
        )
    patch = getattr(getattr(model.backbone, "backbone", None), "patch_size", 1)
    if isinstance(patch, int) and min(inputs.shape[2:4]) < patch:
        raise UserError(f"the frames are smaller than the backbone's patch_size={patch}. Raise size.")


def align_classes(sets: Mapping[str, LabelledSet], num_classes: int, learnt: object) -> None:
    """A held-out set without a class map takes the classes of training, since it may lack some."""
    owner, classes = next((f"data.{split}", each.classes) for split, each in sets.items())
    if "train" not in sets and isinstance(learnt, list):
        owner, classes = "the training data", learnt
    for split, dataset in sets.items():
        if dataset.classes == classes:
            continue
        if dataset.class_map is not None or dataset.class_agnostic or classes == [ANY_ACTION]:
            raise UserError(
                f"{owner} has the classes {first_few(classes)}, and data.{split} "
                f"{first_few(dataset.classes) or 'none'}. Give both the same class_map and class_agnostic."
            )
        try:
            dataset.use_classes(classes)
        except UserError as error:
            raise UserError(f"data.{split}, with the classes of {owner}: {error}") from None
    if len(classes) != num_classes:
        way_out = "set class_agnostic=True in the data sets" if num_classes == 1 else "give all in class_map"
        first = next(iter(sets.values()))
        may_be_mistyped = 1 < num_classes < len(classes) and first.class_map is None
        rarest = first.rarest_labels()[: len(classes) - num_classes] if may_be_mistyped else []
        raise UserError(
            f"{owner} has {len(classes)} classes ({first_few(classes, 12)}), and "
            f"task.model.rpn_head.num_classes is {num_classes}. Set that to {len(classes)}, or {way_out}."
            + f"\nIs a label of {first.ann_file} mistyped? The rarest: {first_few(rarest)}."
            * bool(rarest)
        )


def check_held_out(split: str, dataset: LabelledSet, classifier: Classifier | None, *, score: bool) -> None:
    labels = {label for video in dataset.videos for label in video.actions.labels}
    if score and not labels:
        raise UserError(
            f"data.{split}: the videos chosen from {dataset.ann_file} have no actions, so there is no mAP. "
            "Choose others, or only write their detections: evaluation.score=False, or training's --not_eval."
        )
    if classifier is None:
        return
    known = {video.name: classifier.of_video(video.name) for video in dataset.videos}
    if lacking := [name for name, scores in known.items() if scores is None]:
        raise UserError(
            f"data.{split}: external_cls has no scores for {first_few(lacking)} in {classifier.path}."
        )
    names = next(scores[0] for scores in known.values() if scores)
    if score and labels.isdisjoint(names):
        raise UserError(
            f"data.{split}: external_cls names {first_few(names)}, and no action of this set is called so."
        )


def predict_options(dataset: LabelledSet, keys: tuple[str, ...]) -> dict[str, Any]:
    """`predict` then treats a video as this set does."""
    options = {
        each.name: getattr(dataset, each.name) for each in dataclasses.fields(dataset) if each.name in keys
    }
    options |= {"class_map": dataset.classes}
    if not dataset.resize_length:
        options["usual_fps"] = statistics.median_low(video.fps for video in dataset.videos)
    return options
