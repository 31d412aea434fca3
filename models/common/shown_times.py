"""When the frames that `predict` writes are shown."""

from collections.abc import Sequence

import numpy as np

from ds_train.data.media.recording import Recording
from ds_train.data.sampling import CLOCK_SLACK


def shown_times(recording: Recording, numbers: Sequence[int], stride: int) -> np.ndarray | None:
    """Return the second at which each of these frames appears, from the first on, and then the end.

    The frames are `stride` apart. None stands for a constant rate, which needs no times.
    """
    info = recording.info
    if not info.fps:
        return None
    times = np.append(recording.times(), info.duration + np.arange(stride) / info.fps)
    times = times[[*numbers, numbers[-1] + stride]] - times[numbers[0]]
    is_constant = np.abs(times - np.arange(len(times)) * stride / info.fps).max() <= CLOCK_SLACK
    return None if is_constant else times
