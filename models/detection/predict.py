"""Detections and backbone features for a user's own files."""

import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ds_train.data.index import open_recording
from ds_train.errors import Unreadable, UserError
from ds_train.models.common.predict_io import find_inputs, process_inputs
from ds_train.models.detection.data.cutting import Track, sliding_windows
from ds_train.models.detection.data.features import FeatureSteps, find_features, read_features
from ds_train.models.detection.data.frames import FrameSteps
from ds_train.models.detection.data.names import Names, bare, read_names
from ds_train.models.detection.networks.detector import Detector
from ds_train.models.detection.scoring.post_processing import PostProcessing
from ds_train.models.detection.scoring.report import results_json
from ds_train.models.detection.survey import check_inputs
from ds_train.models.detection.timeline import timeline
from ds_train.storage.writing import atomic_write, write_json

log = logging.getLogger(__name__)

TIMELINE = ".png"


def class_names(class_map: Names | None, count: int) -> list[str]:
    if class_map is None:
        log.warning("The classes have no names. Give them with --options class_map=FILE.")
        return [f"class {number}" for number in range(count)]
    if len(names := read_names(class_map)) != count:
        raise UserError(f"class_map names {len(names)} classes, and the model has {count}.")
    return names


@dataclass(frozen=True)
class Predictor:
    model: Detector
    processing: PostProcessing
    pacing: FeatureSteps | FrameSteps
    classes: list[str]
    window: int | None
    overlap: float
    fps: float | None
    usual_fps: float | None
    """That of the videos that the model knows. It serves for a file that has none."""
    duration: float | None
    affixes: tuple[str, str]
    assume_bt709: bool

    def detect_each(self, source: Path, destination: Path, min_score: float) -> None:
        def detect(path: Path, output: Path) -> None:
            track, parts = self._open(path), []
            for sample in self._samples(track, self.overlap):
                predictions = self.model(*self._on_device(sample))
                parts += self.processing.detect(predictions, [sample["excerpt"]], self.classes)
            if (classifier := self.processing.external_cls) and classifier.of_video(track.video) is None:
                log.warning(
                    "%s has no scores for %s, so its actions have no class.", classifier.path, track.video
                )
            found = self.processing.pool(parts, windows=bool(self.window))
            found = found[(-found.scores).argsort(kind="stable")]
            found = found[found.scores >= min_score]
            with atomic_write(output.with_suffix(TIMELINE)) as partial:
                Image.fromarray(timeline(track.video, (0, track.duration), found).numpy()).save(partial)
                write_json(output, results_json({track.video: found}))

        inputs = self._inputs(source)
        process_inputs(source, inputs, destination, detect, [".json"], lambda _: ".json", beside=(TIMELINE,))

    def extract_each(self, source: Path, destination: Path) -> None:
        """(steps, channels), as `ActionFeatures` reads them."""
        if (backbone := self.model.backbone) is None:
            raise UserError("This model has no backbone, so it cannot extract features.")

        def extract(path: Path, output: Path) -> None:
            track, parts, done = self._open(path), [], 0
            for sample in self._samples(track, overlap=0):
                frames, mask = self._on_device(sample)
                steps = backbone(frames, mask.shape[1])[0].T[mask[0]].float().cpu()
                parts.append(steps[-(track.steps - done) :])  # The last window overlaps the one before.
                done += len(parts[-1])
            with atomic_write(output) as partial, partial.open("wb") as file:
                np.save(file, torch.cat(parts).numpy())

        process_inputs(source, self._inputs(source), destination, extract, [".npy"], lambda _: ".npy")

    def _inputs(self, source: Path) -> list[Path]:
        if isinstance(self.pacing, FrameSteps):
            inputs = find_inputs(source)
        elif not (
            inputs := [source / name for name in find_features(source)] if source.is_dir() else [source]
        ):
            raise UserError(
                f"{source} holds no feature files. This model has no backbone, so it cannot take videos."
            )
        if self.duration and inputs[1:]:
            raise UserError(f"duration is for one file, and {source} has {len(inputs)}. Give fps instead.")
        return inputs

    def _open(self, path: Path) -> Track:
        name = bare(path.absolute().name).removeprefix(self.affixes[0]).removesuffix(self.affixes[1])
        if isinstance(self.pacing, FeatureSteps):
            features = read_features([path])
            duration, fps = self._length(path, self.pacing.frames(len(features)))
            return self.pacing.track(name, features, duration, fps)
        recording = open_recording(path, assume_bt709=self.assume_bt709)
        if not (info := recording.info).fps:
            info = dataclasses.replace(info, fps=info.frames / self._length(path, info.frames)[0])
        return self.pacing.track(name, dataclasses.replace(recording, info=info), self.fps or info.fps)

    def _length(self, path: Path, frames: float) -> tuple[float, float]:
        """The duration and the frame rate of something that tells neither."""
        if self.duration:
            return self.duration, self.fps or frames / self.duration
        if not (fps := self.fps or self.usual_fps):
            rate = f"fps=RATE, at which a step is feature_stride={self.pacing.feature_stride:g} frames"
            raise Unreadable(
                path, f"does not tell how long its video is. Give --options duration=SECONDS, or {rate}"
            )
        if not self.fps:
            log.info(
                "Taking %g frames a second for %s, as in the run's data. fps or duration sets another.",
                fps,
                path.name,
            )
        return frames / fps, fps

    def _samples(self, track: Track, overlap: float) -> Iterator[dict[str, Any]]:
        if not self.window:
            yield track.sample(range(track.steps), getattr(self.pacing, "pad_length", None) or track.steps)
            return
        windows = sliding_windows(track.steps, self.window, overlap)
        yield from (track.sample(each, self.window, len(windows)) for each in windows)

    def _on_device(self, sample: dict[str, Any]) -> tuple[Tensor, Tensor]:
        device = next(self.model.parameters()).device
        inputs, mask = (sample[key][None].to(device) for key in ("inputs", "mask"))
        inputs = inputs.mT if inputs.ndim == 3 else inputs
        try:
            check_inputs(self.model, inputs)
        except UserError as error:
            raise Unreadable(sample["excerpt"].video, f"does not fit: {str(error).rstrip('.')}") from None
        return inputs, mask
