"""Computes timestamps for the frames that `predict` writes, so that a variable frame rate is preserved."""

from collections.abc import Sequence

import numpy as np

from ds_train.data.media.recording import Recording
from ds_train.data.sampling import TIMESTAMP_TOLERANCE


def frame_timestamps(recording: Recording, numbers: Sequence[int], stride: int) -> np.ndarray | None:
    """Return the timestamps of a recording's frames `numbers`, followed by the time at which the last ends.

    The frames are `stride` apart, and times are seconds from the first of them. The result is None if the
    frame rate is constant or unknown, since no timestamps are needed then.
    """
    info = recording.info
    if not info.fps:
        return None
    times = np.append(recording.times(), info.duration + np.arange(stride) / info.fps)
    times = times[[*numbers, numbers[-1] + stride]] - times[numbers[0]]
    is_constant = np.abs(times - np.arange(len(times)) * stride / info.fps).max() <= TIMESTAMP_TOLERANCE
    return None if is_constant else times
