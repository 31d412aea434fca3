"""Shortens the import of torch and DeepSpeed, with which every rank starts."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the collector, and keep it from walking the modules that are imported inside afterwards."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Python must still finalise these objects, and so flush their files.
