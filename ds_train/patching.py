"""Replaces attributes of another library's objects for a while, where that library offers no hook."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(target: Any, **replacements: Any) -> Iterator[None]:
    """Set these attributes of an object, a class or a module, and restore them on leaving."""
    before = dict(vars(target))
    for name, value in replacements.items():
        setattr(target, name, value)
    try:
        yield
    finally:
        for name in replacements:
            if name in before:
                setattr(target, name, before[name])
            else:
                delattr(target, name)
