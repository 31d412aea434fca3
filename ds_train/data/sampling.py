"""Chooses which frames of a recording make up a clip.

A clip is drawn from a segment, which is a range of consecutive frames that it may not leave.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from ds_train.data.media.recording import DEFAULT_FPS, Recording, VideoInfo
from ds_train.errors import UserError

TIMESTAMP_TOLERANCE = 0.0015
"""In seconds. It allows for Matroska (.mkv) files, which round times to milliseconds."""
ROUNDING_SLACK = 1e-6
"""Keeps a floating-point error from changing a number of frames that is rounded up or down."""


@dataclass(frozen=True)
class Sampling:
    """The length of a clip, and the spacing of its frames: every `stride`-th frame, or `fps` a second.

    Segments and their lengths are counted in frames. With `fps`, frame number n stands for the time n /
    `info.fps`, as if the frames came evenly at their mean rate. The frame that is really on screen at that
    time is then looked up, so variable frame rates work too.
    """

    num_frames: int
    stride: int = 1
    fps: float | None = None
    random_stride: bool = False
    """Whether each clip draws its stride from 1 to `stride`."""

    def __post_init__(self) -> None:
        if self.fps and self.stride > 1:
            raise UserError(f"stride={self.stride} and fps={self.fps:g} both space a clip's frames. Set one.")
        if self.fps and self.random_stride:
            raise UserError(f"random_stride has no stride to draw with fps={self.fps:g}. Set one of them.")

    def spacing(self, info: VideoInfo) -> float:
        """Return the smallest distance between two frames of a clip, in the recording's frames."""
        if self.fps:
            return info.fps / self.fps
        return 1 if self.random_stride else self.stride

    def starts(self, info: VideoInfo, length: int) -> int:
        """Count the frames at which a clip can start in a segment of `length` frames."""
        return max(0, math.ceil(length - (self.num_frames - 1) * self.spacing(info) - ROUNDING_SLACK))

    def why_no_clip(self, info: VideoInfo, length: int) -> str | None:
        """Return why a segment of `length` frames gives no clip, or None if a clip fits."""
        if self.fps and not info.fps:
            return "has no frame rate. Set source_fps, or sample by stride"
        if self.starts(info, length):
            return None
        part = f" in a row within span and scene_length, of {info.frames}" if length < info.frames else ""
        return f"is too short: it has {length} frames{part}, and a clip takes {self.extent(info)}"

    def extent(self, info: VideoInfo) -> int:
        """Count the recording's frames from a clip's first to its last, including both."""
        return math.floor((self.num_frames - 1) * self.spacing(info) + ROUNDING_SLACK) + 1

    def as_frames(self, recording: Recording, segments: list[range]) -> list[range]:
        """Convert segments to ranges of real frame numbers. The two differ only with `fps`."""
        if not (self.fps and segments):
            return segments
        moments = np.array([(segment.start, segment.stop) for segment in segments]) / recording.info.fps
        return [
            range(*ends)
            for ends in np.searchsorted(recording.times(), moments - TIMESTAMP_TOLERANCE).tolist()
        ]

    def frames(self, recording: Recording, segment: range, position: float) -> list[int]:
        """Return the frame numbers of one clip in `segment`.

        `position` in [0, 1) chooses among the possible starts, from the earliest to the latest.
        """
        info, spacing = recording.info, self.spacing(recording.info)
        starts = self.starts(info, len(segment))
        if self.random_stride:
            max_stride = min(self.stride, (len(segment) - 1) // max(1, self.num_frames - 1))
            spacing = int(torch.randint(1, max(1, max_stride) + 1, ()))
            starts = len(segment) - (self.num_frames - 1) * spacing
        start = segment.start + min(starts - 1, int(position * starts))
        if not self.fps:
            return [start + frame * int(spacing) for frame in range(self.num_frames)]
        times = recording.times()
        # A frame that is already on screen when the segment begins belongs to the previous segment.
        first = np.searchsorted(times, segment.start / info.fps - TIMESTAMP_TOLERANCE).clip(
            max=info.frames - 1
        )
        moments = start / info.fps + np.arange(self.num_frames) / self.fps
        return frames_on_screen(times, moments).clip(min=first).tolist()

    def longest_clip_to_end(self, recording: Recording) -> tuple[list[int], float]:
        """Return the frame numbers and frame rate of the longest clip that ends on the last frame."""
        info = recording.info
        if not (self.fps and info.fps):
            numbers = list(range((info.frames - 1) % self.stride, info.frames, self.stride))
            return numbers, self.fps or (info.fps or DEFAULT_FPS) / self.stride
        times = recording.times()
        seconds_before_end = (
            np.arange(math.floor((times[-1] + TIMESTAMP_TOLERANCE) * self.fps) + 1)[::-1] / self.fps
        )
        return frames_on_screen(times, times[-1] - seconds_before_end).clip(0).tolist(), self.fps


def frames_on_screen(times: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Return the number of the frame on screen at each moment. `times` says when each frame appears."""
    return np.searchsorted(times, moments + TIMESTAMP_TOLERANCE, side="right") - 1
