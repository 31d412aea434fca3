"""Compares a stored config with today's."""

import dataclasses
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_train.config.component import Component, to_json


@dataclass(frozen=True)
class Change:
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.old!r} -> {self.new!r}"


def changes_between(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Change]]:
    """Yield each dotted key at which two JSON values differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from changes_between(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, Change(old, new)


def with_new_defaults(stored: Any, current: Any) -> Any:
    """Add to a stored JSON config the keys that its sections and constructors have gained, at their defaults.

    `current` is the same part of today's checked config.
    """
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        return list(map(with_new_defaults, stored, current))
    if not isinstance(stored, dict):
        return stored
    parts: dict[str, Any] = current if isinstance(current, dict) else {}
    defaults: dict[str, Any] = {}
    if isinstance(current, Component):
        if stored.get("type") == current.type:
            parts, parameters = current.arguments, inspect.signature(current.factory).parameters
            defaults = {name: parameters[name].default for name in parts.keys() & parameters.keys()}
    elif dataclasses.is_dataclass(current):
        for field in dataclasses.fields(current):
            if field.metadata.get("inline"):
                stored = with_new_defaults(stored, getattr(current, field.name))
            else:
                parts[field.name] = getattr(current, field.name)
                factory = field.default_factory
                defaults[field.name] = field.default if factory is dataclasses.MISSING else factory()
    absent = (dataclasses.MISSING, inspect.Parameter.empty)
    gained = {
        name: to_json(value) for name, value in defaults.items() if all(value is not mark for mark in absent)
    }
    return gained | {name: with_new_defaults(value, parts.get(name)) for name, value in stored.items()}


def is_existing_path(value: Any) -> bool:
    try:
        return isinstance(value, str) and value != "" and Path(value).expanduser().exists()
    except (OSError, RuntimeError, ValueError):  # It is some other text.
        return False


def with_moved_paths(stored: Any, given: Any) -> Any:
    """Return a stored JSON section, with the given one's path wherever its own no longer exists."""
    if isinstance(stored, dict) and isinstance(given, dict) and stored.get("type") == given.get("type"):
        return {name: with_moved_paths(value, given.get(name)) for name, value in stored.items()}
    if isinstance(stored, list) and isinstance(given, list) and len(stored) == len(given):
        return list(map(with_moved_paths, stored, given))
    return (
        given
        if isinstance(stored, str) and is_existing_path(given) and not is_existing_path(stored)
        else stored
    )
