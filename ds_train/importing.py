"""Shortens the import of torch and DeepSpeed, with which every rank starts."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the collector, and keep it from ever walking the modules that are imported inside."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
