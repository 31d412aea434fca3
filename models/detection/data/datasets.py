"""The two data sets: features from files, and frames from videos."""

import dataclasses
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from ds_train.data.finding import base_of, find_recordings
from ds_train.data.framing import Framing, Resize, Sides
from ds_train.data.index import load_index
from ds_train.data.media.recording import Recording
from ds_train.data.order import evenly_spaced
from ds_train.errors import Unreadable, UserError
from ds_train.models.detection.data.augment import Augmentation
from ds_train.models.detection.data.cutting import Share, Steps, Track
from ds_train.models.detection.data.features import FeatureSteps, ResizeTool, find_features, read_features
from ds_train.models.detection.data.frames import FrameSteps
from ds_train.models.detection.data.labelled_set import LabelledSet, Video
from ds_train.models.detection.data.labels import Labelled
from ds_train.models.detection.data.names import FEATURE_SUFFIXES, Files
from ds_train.models.detection.data.selection import Found, with_files
from ds_train.models.detection.data.text import listed
from ds_train.registry import DATASETS
from ds_train.storage.workers import PATIENCE_SECONDS

FILES_TRIED = 5
"""So many feature files are read at the start, to see that they fit the settings."""


@DATASETS.register_module()
@dataclass(kw_only=True, eq=False)
class ActionFeatures(LabelledSet):
    data_path: list[Path]
    video_path: Path | None = None
    feat_format: Literal["npy", "npz", "pt", "csv"] | None = None
    sample_stride: PositiveInt = 1
    offset_frames: NonNegativeFloat = 0
    resize_tool: ResizeTool = "torchvision_align"
    pad_length: Steps | None = None

    def __post_init__(self) -> None:
        if self.pad_length and self.window_size:
            raise UserError("pad_length takes a video whole, and window_size cuts it up. Set one of them.")
        roots = self.data_path if isinstance(self.data_path, list | tuple) else [self.data_path]
        self.data_path = list(map(Path, roots))
        if not roots:
            raise UserError("data_path names no folder.")
        super().__post_init__()
        self._try_files()

    def folders(self) -> list[Files]:
        suffixes = [f".{self.feat_format}"] if self.feat_format else FEATURE_SUFFIXES
        return [
            Files(root, find_features(root, suffixes), self.prefix, self.suffix) for root in self.data_path
        ]

    def pacing(self) -> FeatureSteps:
        pad_length = None if self.training and self.trunc_len else self.pad_length
        strides = self.feature_stride, self.sample_stride
        return FeatureSteps(*strides, self.offset_frames, self.resize_length, self.resize_tool, pad_length)

    def measure(self, found: list[Found]) -> list[tuple[float, float]]:
        needs_rate = not (self.fps or self.resize_length)
        lacking = [
            each for each in found if not each.labelled.duration or (needs_rate and not each.labelled.frames)
        ]
        if lacking and self.video_path:
            self._measure_videos([each.labelled for each in lacking], Path(self.video_path))
        elif lacking and self.fps:
            for each in lacking:
                frames = each.labelled.frames or self.pacing().frames(len(self._read(each.files)))
                each.labelled.duration = frames / self.fps
        elif lacking:
            lines = [f"{each.labelled.place}: {each.labelled.name}" for each in lacking]
            way_out = "Set video_path to their folder, or fps to their frame rate"
            raise UserError(
                listed(f"{self.ann_file} lacks the duration or frame count of these. {way_out}:", lines)
            )
        lengths = [(each.labelled.duration or 0, each.labelled.frames or 0) for each in found]
        return [(duration, self.fps or frames / duration) for duration, frames in lengths]

    def _measure_videos(self, videos: list[Labelled], root: Path) -> None:
        names = find_recordings(root)
        folder = Files(
            root, names, self.prefix if all(Path(each).name.startswith(self.prefix) for each in names) else ""
        )
        with_files(self.ann_file, videos, [folder])
        found = [Found(video, [folder.find(video.name)]) for video in videos]
        for video, recording in zip(videos, _recordings(self.ann_file, root, found, self.fps), strict=True):
            video.duration = video.duration or recording.info.duration
            video.frames = video.frames or video.duration * recording.info.fps

    def _read(self, files: list[str]) -> Tensor:
        return read_features([root / file for root, file in zip(self.data_path, files, strict=True)])

    def _try_files(self) -> None:
        """A wrong stride would put every label in the wrong place, and nothing else would tell."""
        shapes, failures = [], []
        for video in (self.videos[each] for each in evenly_spaced(FILES_TRIED, len(self.videos))):
            try:
                rows, channels = self._read(video.files).shape
                shapes.append((video, rows, channels))
            except Unreadable as error:
                failures.append(str(error))
        if not shapes:
            raise UserError(listed("None of the feature files that were tried can be read:", failures))
        self.channels = statistics.mode(channels for _, _, channels in shapes)

        if all(abs(self._misfit(video, rows)) > 1 for video, rows, _ in shapes):
            video, rows, _ = max(shapes, key=lambda each: each[1])
            frames = video.duration * video.fps
            raise UserError(
                f"{self.data_path[0] / video.files[0]} has {rows} rows for {frames:.0f} frames, which is one "
                f"in {frames / rows:.3g}. Correct feature_stride={self.feature_stride:g}, or fps."
            )

    def _misfit(self, video: Video, rows: int) -> float:
        """How much longer the features are than their video, in units of what we let pass."""
        if self.resize_length and not self.fps:  # Then no stride is needed, and it may not be set.
            return 0
        frames = video.duration * video.fps
        return (self.pacing().frames(rows) - frames) / (
            0.15 * frames + 2 * (self.feature_stride + self.offset_frames)
        )

    def whole_length(self, track: Track) -> int:
        return self.pad_length or track.steps

    def track(self, video: Video) -> Track:
        if (features := self._read(video.files)).shape[1] != self.channels:
            reason = f"gives {features.shape[1]} channels, and the other files {self.channels}"
            raise Unreadable(self.data_path[0] / video.files[0], reason)
        if self._misfit(video, len(features)) < -1 and not self.filter_gt:
            seconds = self.pacing().frames(len(features)) / video.fps
            reason = f"covers only {seconds:.4g} of its video's {video.duration:.4g} s"
            raise Unreadable(self.data_path[0] / video.files[0], reason)
        return self.pacing().track(video.name, features, video.duration, video.fps)


@DATASETS.register_module()
@dataclass(kw_only=True, eq=False)
class ActionVideos(LabelledSet):
    data_path: Path
    size: Sides = 160
    resize: Resize = "cover"
    frames_per_step: Annotated[int, Field(gt=0, le=64)] = 1
    crop_area: tuple[Share, Share] | None = None
    random_flip: bool = False
    rand_augment: bool = False
    color_jitter: Annotated[float, Field(ge=0, le=1)] = 0.0
    assume_bt709: bool = True
    timeout: PositiveFloat = PATIENCE_SECONDS

    def __post_init__(self) -> None:
        if not (self.window_size or self.resize_length or (self.training and self.trunc_len)):
            raise UserError("A backbone takes a fixed number of frames. Set window_size or resize_length.")
        if self.crop_area and self.crop_area[0] > self.crop_area[1]:
            raise UserError(f"crop_area={self.crop_area} must give the smaller share first.")
        self.data_path, self._framing = Path(self.data_path), Framing.of(self.size, self.resize)
        changes = self.crop_area, self.random_flip, self.rand_augment, self.color_jitter
        self._augmentation = Augmentation(self._framing, *changes) if self.training else None
        super().__post_init__()

    def folders(self) -> list[Files]:
        return [Files(self.data_path, find_recordings(self.data_path), self.prefix, self.suffix)]

    def pacing(self) -> FrameSteps:
        framing = self._augmentation.reading() if self._augmentation else self._framing
        return FrameSteps(
            self.feature_stride, self.resize_length, self.frames_per_step, framing, self.timeout
        )

    def measure(self, found: list[Found]) -> list[tuple[float, float]]:
        """A video's own clock counts, whatever the annotations say of it."""
        recordings = _recordings(self.ann_file, self.data_path, found, self.fps, self.timeout)
        self._recordings = {
            each.labelled.name: own.assuming_bt709(self.assume_bt709)
            for each, own in zip(found, recordings, strict=True)
        }
        return [(each.info.duration, self.fps or each.info.fps) for each in recordings]

    def track(self, video: Video) -> Track:
        return self.pacing().track(video.name, self._recordings[video.name], video.fps, self._augmentation)


def _recordings(
    path: Path, root: Path, found: list[Found], fps: float | None, patience: float = PATIENCE_SECONDS
) -> list[Recording]:
    """Each with a frame rate. For a folder of pictures it follows from its duration, or is `fps`."""
    recordings, problems = [], []
    for each, entry in zip(
        found, load_index(root, [each.files[0] for each in found], patience=patience), strict=True
    ):
        if entry.problem:
            problems.append(f"{each.labelled.place}: {base_of(root) / entry.name} {entry.problem}.")
            continue
        recording, duration = entry.recording(base_of(root)), each.labelled.duration
        if not (rate := recording.info.fps or (recording.info.frames / duration if duration else fps)):
            problems.append(f"{each.labelled.place}: {recording.path} has no frame rate. Set fps.")
            continue
        recordings.append(dataclasses.replace(recording, info=dataclasses.replace(recording.info, fps=rate)))
    if problems:
        raise UserError(
            listed(f"{path} names videos that cannot be used. Mend them, or use block_list:", problems)
        )
    return recordings
