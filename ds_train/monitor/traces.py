"""Records PyTorch profiler traces, for the steps in `logging.profile_steps`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from ds_train.storage.writing import atomic_write

log = logging.getLogger(__name__)


@contextmanager
def profiler_trace(path: Path, device: torch.device) -> Iterator[None]:
    """Profile the code inside, and write a Chrome trace to `path`.

    A failure to write it is only a warning.
    """
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        yield
    try:
        with atomic_write(path) as partial:
            profile.export_chrome_trace(str(partial))
        log.info("Wrote %s", path)
    except (OSError, RuntimeError) as error:
        log.warning("%s was not written: %s", path, error)
