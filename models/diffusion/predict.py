"""Implements `ds-train predict` for video diffusion: it extends a user's video with forecast frames."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ds_train.data.framing import Framing
from ds_train.data.index import open_recording
from ds_train.data.sampling import Sampling
from ds_train.data.video_writer import write_video
from ds_train.errors import Unreadable
from ds_train.models.common.pixels import to_frames
from ds_train.models.common.timestamps import frame_timestamps
from ds_train.models.diffusion.forecasts import Forecaster
from ds_train.models.diffusion.rvd import FIRST_TARGET


def continue_clip(
    source: Path,
    destination: Path,
    forecaster: Forecaster,
    framing: Framing,
    given: Sampling,
    frames: int,
    *,
    assume_bt709: bool,
) -> None:
    """Write the video at the model's size and frame rate, followed by `frames` forecast frames.

    `given` picks the video's frames, and the forecast starts from the last `given.num_frames` of them.
    """
    recording = open_recording(source, assume_bt709=assume_bt709)
    numbers, fps = given.longest_clip_to_end(recording)
    if len(numbers) < (needed := min(FIRST_TARGET, given.num_frames)):
        reason = f"it gives {len(numbers)} frame at the model's rate, and a forecast takes {needed}"
        raise Unreadable(source, f"is too short: {reason}")

    def output_frames() -> Iterator[Tensor]:
        latest: deque[Tensor] = deque(maxlen=given.num_frames)
        for frame in framing.stream(recording, numbers):
            latest.append(frame)
            yield frame.expand(-1, -1, 3)
        clip = torch.stack(list(latest))[None].to(next(forecaster.model.parameters()).device)
        yield from to_frames(forecaster(clip, frames)[0, 0])

    # With a fixed `fps` the frames were picked at even intervals, so the output needs no frame times.
    times = None if given.fps else frame_timestamps(recording, numbers, given.stride)
    if times is not None:
        times = np.append(times, times[-1] + np.arange(1, frames + 1) / fps)
    write_video(destination, output_frames(), fps, times=times)
