"""A video's frames as steps. They are chosen by their times, so labels fit at a variable frame rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ds_train.data.framing import Framing
from ds_train.data.media.recording import Recording
from ds_train.data.sampling import on_display
from ds_train.errors import Unreadable
from ds_train.models.detection.data.cutting import Clock, Track
from ds_train.storage.workers import call_with_timeout


@dataclass(frozen=True)
class FrameSteps:
    feature_stride: float
    resize_length: int | None
    frames_per_step: int
    framing: Framing
    timeout: float

    def count(self, duration: float, fps: float) -> int:
        return self.resize_length or max(1, math.ceil(duration * fps / self.feature_stride - 1e-6))

    def clock(self, duration: float, fps: float) -> Clock:
        return Clock(0, duration / self.resize_length if self.resize_length else self.feature_stride / fps)

    def track(
        self, video: str, recording: Recording, fps: float, finish: Callable[[Tensor], Tensor] | None = None
    ) -> Track:
        """`finish` takes the place of the centre crop."""
        duration = recording.info.duration
        clock, each = self.clock(duration, fps), self.frames_per_step

        def read(span: range, length: int) -> Tensor:
            places = np.arange(length * each).clip(max=len(span) * each - 1) + 0.5 * bool(self.resize_length)
            numbers = on_display(recording.times(), clock.seconds(span.start + places / each)).clip(0)
            size = self.framing.resized(recording.info)
            try:
                frames = call_with_timeout(self.timeout, lambda: recording.read(numbers, size))
            except TimeoutError:
                raise Unreadable(recording.path, f"gave no frame within {self.timeout:g} seconds") from None
            return (finish or self.framing.cut)(frames)

        return Track(video, duration, clock, self.count(duration, fps), read)
