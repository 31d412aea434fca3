"""Which frames make a clip."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from ds_train.data.media.recording import DEFAULT_FPS, Recording, VideoInfo
from ds_train.errors import UserError

CLOCK_SLACK = 0.0015  # Seconds. Matroska rounds timestamps to milliseconds.
ROUNDING = 1e-6


@dataclass(frozen=True)
class Sampling:
    """Lengths count frames. With `fps` they stand for times, as if the frames came at their mean rate."""

    num_frames: int
    stride: int = 1
    fps: float | None = None
    random_stride: bool = False

    def __post_init__(self) -> None:
        if self.fps and self.stride > 1:
            raise UserError(f"stride={self.stride} and fps={self.fps:g} both space a clip's frames. Set one.")
        if self.fps and self.random_stride:
            raise UserError(f"random_stride has no stride to draw with fps={self.fps:g}. Set one of them.")

    def spacing(self, info: VideoInfo) -> float:
        """The least distance between two frames of a clip."""
        return info.fps / self.fps if self.fps else 1 if self.random_stride else self.stride

    def starts(self, info: VideoInfo, length: int) -> int:
        """At how many frames of a stretch a clip can start."""
        return max(0, math.ceil(length - (self.num_frames - 1) * self.spacing(info) - ROUNDING))

    def shortfall(self, info: VideoInfo, length: int) -> str | None:
        """Why a stretch gives no clip, if it gives none."""
        if self.fps and not info.fps:
            return "has no frame rate. Set source_fps, or sample by stride"
        if self.starts(info, length):
            return None
        part = f" in a row within span and scene_length, of {info.frames}" if length < info.frames else ""
        return f"is too short: it has {length} frames{part}, and a clip takes {self.extent(info)}"

    def extent(self, info: VideoInfo) -> int:
        """Count the frames from a clip's first to its last."""
        return math.floor((self.num_frames - 1) * self.spacing(info) + ROUNDING) + 1

    def as_frames(self, recording: Recording, stretches: list[range]) -> list[range]:
        """Return the frames that these stretches hold, which with `fps` are stretches of time."""
        if not (self.fps and stretches):
            return stretches
        moments = np.array([(stretch.start, stretch.stop) for stretch in stretches]) / recording.info.fps
        return [range(*ends) for ends in np.searchsorted(recording.times(), moments - CLOCK_SLACK).tolist()]

    def frames(self, recording: Recording, stretch: range, place: float) -> list[int]:
        """A clip within `stretch`, at `place` in [0, 1) of its possible starts."""
        info, spacing = recording.info, self.spacing(recording.info)
        starts = self.starts(info, len(stretch))
        if self.random_stride:
            widest = min(self.stride, (len(stretch) - 1) // max(1, self.num_frames - 1))
            spacing = int(torch.randint(1, max(1, widest) + 1, ()))
            starts = len(stretch) - (self.num_frames - 1) * spacing
        start = stretch.start + min(starts - 1, int(place * starts))
        if not self.fps:
            return [start + frame * int(spacing) for frame in range(self.num_frames)]
        times = recording.times()
        # A frame that is on display as the stretch begins belongs to the stretch before.
        first = np.searchsorted(times, stretch.start / info.fps - CLOCK_SLACK).clip(max=info.frames - 1)
        return (
            on_display(times, start / info.fps + np.arange(self.num_frames) / self.fps).clip(first).tolist()
        )

    def up_to_the_end(self, recording: Recording) -> tuple[list[int], float]:
        """The longest clip that ends on the last frame, and the rate at which it plays."""
        info = recording.info
        if not (self.fps and info.fps):
            numbers = list(range((info.frames - 1) % self.stride, info.frames, self.stride))
            return numbers, self.fps or (info.fps or DEFAULT_FPS) / self.stride
        times = recording.times()
        before = np.arange(math.floor((times[-1] + CLOCK_SLACK) * self.fps) + 1)[::-1] / self.fps
        return on_display(times, times[-1] - before).clip(0).tolist(), self.fps


def on_display(times: np.ndarray, moments: np.ndarray) -> np.ndarray:
    return np.searchsorted(times, moments + CLOCK_SLACK, side="right") - 1
