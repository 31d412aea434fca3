"""What the data sets of features and of frames share."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Protocol

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch.nn.utils.rnn import pad_sequence

from ds_train.errors import UserError
from ds_train.models.detection.data import cutting, selection
from ds_train.models.detection.data.annotations import read_annotations
from ds_train.models.detection.data.cutting import Clock, Overlap, Share, Steps, Track
from ds_train.models.detection.data.names import Classes, Files, Names
from ds_train.models.detection.data.selection import Found
from ds_train.models.detection.scoring.precision import distinct
from ds_train.models.detection.scoring.segments import Segments

log = logging.getLogger(__name__)

ANY_ACTION = "action"
SHORTEST_RESIZED = 0.01


class Pacing(Protocol):
    def count(self, duration: float, fps: float) -> int: ...
    def clock(self, duration: float, fps: float) -> Clock: ...


@dataclass(frozen=True)
class Video:
    name: str
    files: list[str]
    duration: float
    fps: float
    actions: Segments


@dataclass(kw_only=True, eq=False)
class LabelledSet(ABC):
    """docs/detection.md says what each field does. `collate` describes a batch."""

    ann_file: Path
    subset_name: str | None = None
    val_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    class_map: Names | None = None
    block_list: Names | None = None
    class_agnostic: bool = False
    filter_gt: bool = False
    keep_empty: bool = False
    prefix: str = ""
    suffix: str = ""
    feature_stride: PositiveFloat = 1
    fps: PositiveFloat | None = None
    whole_frames: bool = False
    resize_length: Steps | None = None
    window_size: Steps | None = None
    window_overlap_ratio: Overlap = 0.5
    ioa_thresh: Overlap = 0.75
    trunc_len: Steps | None = None
    trunc_thresh: Share = 0.5
    crop_ratio: tuple[Share, Share] | None = None
    training: bool = True

    @abstractmethod
    def folders(self) -> list[Files]: ...

    @abstractmethod
    def measure(self, found: list[Found]) -> list[tuple[float, float]]:
        """The duration and the frame rate of each."""

    @abstractmethod
    def pacing(self) -> Pacing: ...

    @abstractmethod
    def track(self, video: Video) -> Track: ...

    def __post_init__(self) -> None:
        if self.resize_length and self.window_size:
            raise UserError("resize_length takes a video whole, and window_size cuts it up. Set one of them.")
        if self.crop_ratio and self.crop_ratio[0] > self.crop_ratio[1]:
            raise UserError(f"crop_ratio={self.crop_ratio} must give the smaller share first.")
        self.ann_file = Path(self.ann_file)
        self.use_classes(self.class_map)

    def use_classes(self, class_map: Names | None) -> None:
        """Read the annotations with this class map, and lay out the samples."""
        path = self.ann_file
        everything = selection.without_ignored(read_annotations(path))
        self._classes = Classes(class_map, (each.label for video in everything for each in video.actions))
        self.classes = [ANY_ACTION] if self.class_agnostic else self._classes.names
        chosen = selection.in_subset(path, everything, self.subset_name, self.block_list)
        found = selection.with_files(path, chosen, folders := self.folders())
        self._root = folders[0].root
        if self.training and (unlisted := len(folders[0]) - len(everything)) > 0:
            log.info("%s has %d more videos than %s names. Those are not used.", self._root, unlisted, path)
        found = selection.own_share(path, found, self.val_share, self.training) if self.val_share else found
        lengths, labelled = self.measure(found), [each.labelled for each in found]
        actions = selection.checked_actions(
            path, labelled, [each[0] for each in lengths], self._classes, self.filter_gt
        )
        self.videos = [
            Video(each.labelled.name, each.files, *length, distinct(own))
            for each, length, own in zip(found, lengths, actions, strict=True)
        ]
        self._numbers = {
            video.name: np.array(
                [0 if self.class_agnostic else self._classes.number(label) for label in video.actions.labels],
                dtype=np.int64,
            )
            for video in self.videos
        }
        self._samples = [(video, window) for video in self.videos for window in self._windows(video)]
        if self.training and not self.keep_empty:
            self._drop_empty()

    def _windows(self, video: Video) -> Sequence[range | None]:
        if not self.window_size or (self.training and self.trunc_len):
            return [None]
        steps = self.pacing().count(video.duration, video.fps)
        return cutting.sliding_windows(steps, self.window_size, self.window_overlap_ratio)

    def _drop_empty(self) -> None:
        def has_actions(video: Video, window: range | None) -> bool:
            targets = self._targets(video, self.pacing().clock(video.duration, video.fps))
            return len(cutting.in_window(targets, window, self.ioa_thresh) if window else targets) > 0

        total, kind = len(self._samples), "windows" if self._samples[0][1] else "videos"
        self._samples = [each for each in self._samples if has_actions(*each)]
        if not self._samples:
            hint = " Are the actions longer than window_size?" if kind == "windows" else ""
            raise UserError(
                f"None of the {total} {kind} chosen from {self.ann_file} holds an action to learn.{hint}"
            )
        if left := total - len(self._samples):
            log.info(
                "%d of %d training %s hold no action, and are left out. keep_empty=True keeps them.",
                left,
                total,
                kind,
            )

    def _targets(self, video: Video, clock: Clock) -> Segments:
        """In steps, with class numbers."""
        times, shortest = video.actions.times, 0.0
        if self.resize_length:
            times, shortest = (
                times.clip(0, video.duration),
                self.filter_gt * SHORTEST_RESIZED * video.duration,
            )
        elif self.whole_frames:
            times = np.trunc(times * video.fps + 1e-6) / video.fps
        usable = (
            (times[:, 1] - times[:, 0] > shortest)
            & (times[:, 0] < video.duration)
            & (times[:, 1] > clock.origin)
        )
        return Segments(clock.steps(times), self._numbers[video.name], video.actions.scores)[usable]

    def __len__(self) -> int:
        return len(self._samples)

    def names(self) -> list[str]:
        """With the classes, since a resumed run would not notice that their numbers had moved."""
        classes = [f"class {number}: {name}" for number, name in enumerate(self.classes)]
        return [*dict.fromkeys(video.name for video, _ in self._samples), *classes]

    def paths(self) -> list[Path]:
        return [self._root / video.files[0] for video in self.videos]

    def sources(self) -> list[Path]:
        """Return the files that samples are read from, for `check_disjoint`."""
        return list(dict.fromkeys(self._root / video.files[0] for video, _ in self._samples))

    def rarest_labels(self) -> list[str]:
        """Each with its first place in the annotations."""
        actions = [
            each
            for video in selection.without_ignored(read_annotations(self.ann_file))
            for each in video.actions
        ]
        counts = Counter(self._classes.number(each.label) for each in actions)
        first = {self._classes.number(each.label): each for each in reversed(actions)}
        return [
            f"{first[number].label!r} at {first[number].place}"
            for number, _ in reversed(counts.most_common())
        ]

    def describe(self, index: int) -> str:
        return self._samples[index][0].name

    @property
    def evaluated_alone(self) -> bool:
        """A detector's output depends on its padding, which a longer video in its batch would add to."""
        return not (self.window_size or self.resize_length or getattr(self, "pad_length", None))

    def whole_length(self, track: Track) -> int:
        return track.steps

    def __getitem__(self, index: int) -> dict[str, Any]:
        video, window = self._samples[index]
        track = self.track(video)
        targets = self._targets(video, track.clock)
        if window and self.window_size:
            targets = cutting.in_window(targets, window, self.ioa_thresh)
            # Only the first window carries all the video's actions, or the records would grow quadratically.
            start, end = track.clock.seconds(window.start), track.clock.seconds(window.stop)
            near = (video.actions.times[:, 1] >= start) & (video.actions.times[:, 0] <= end)
            actions = video.actions[near] if window.start else video.actions
            sample = track.sample(window, self.window_size, len(self._windows(video)), actions)
        elif self.training and self.trunc_len:
            span, targets = cutting.truncated(
                track.steps, targets, self.trunc_len, self.trunc_thresh, self.crop_ratio
            )
            sample = track.sample(span, self.trunc_len)
        else:
            sample = track.sample(range(track.steps), self.whole_length(track), actions=video.actions)
        return sample | {
            "segments": torch.tensor(targets.times).float(),
            "labels": torch.tensor(targets.labels),
        }

    def collate(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        """`inputs` and `mask` are the model's. `segments` (B, N, 2) are padded where `labels` are -1."""

        def stacked(key: str, padding: int = 0) -> torch.Tensor:
            parts = [sample[key] for sample in samples]
            one = parts[0].new_zeros(1, *parts[0].shape[1:])  # So that N is never 0.
            return pad_sequence([*parts, one], batch_first=True, padding_value=padding)[:-1]

        if len({sample["inputs"].shape for sample in samples}) == 1:
            inputs = torch.stack([sample["inputs"] for sample in samples])
        else:
            inputs = stacked("inputs")
        return {
            "inputs": inputs.mT if inputs.ndim == 3 else inputs,
            "mask": stacked("mask"),
            "segments": stacked("segments"),
            "labels": stacked("labels", -1),
            "excerpts": [sample["excerpt"] for sample in samples],
            "classes": self.classes,
        }
