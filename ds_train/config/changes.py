"""Compares the config that is stored with a checkpoint or an export with the current one."""

import dataclasses
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_train.config.component import Component, to_json


@dataclass(frozen=True)
class Change:
    """The stored and the current value of one key."""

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


def with_missing_defaults(stored: Any, current: Any) -> Any:
    """Return a stored JSON config with the keys added that it lacks, at their default values.

    A section or a constructor may have gained keys since the config was stored, which must not count as
    changes. `current` is the same part of the current validated config, and supplies the defaults.
    """
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        return list(map(with_missing_defaults, stored, current))
    if not isinstance(stored, dict):
        return stored
    children: dict[str, Any] = current if isinstance(current, dict) else {}
    defaults: dict[str, Any] = {}
    if isinstance(current, Component):
        if stored.get("type") == current.type:
            children, parameters = current.arguments, inspect.signature(current.factory).parameters
            defaults = {name: parameters[name].default for name in children.keys() & parameters.keys()}
    elif dataclasses.is_dataclass(current):
        for field in dataclasses.fields(current):
            if field.metadata.get("inline"):
                stored = with_missing_defaults(stored, getattr(current, field.name))
            else:
                children[field.name] = getattr(current, field.name)
                factory = field.default_factory
                defaults[field.name] = field.default if factory is dataclasses.MISSING else factory()
    added = {
        name: to_json(value)
        for name, value in defaults.items()
        if value is not dataclasses.MISSING and value is not inspect.Parameter.empty
    }
    return added | {name: with_missing_defaults(value, children.get(name)) for name, value in stored.items()}


def is_existing_path(value: Any) -> bool:
    try:
        return isinstance(value, str) and value != "" and Path(value).expanduser().exists()
    except (OSError, RuntimeError, ValueError):  # The text is not a valid path.
        return False


def with_moved_paths(stored: Any, given: Any) -> Any:
    """Return a stored JSON section, with each path that no longer exists replaced by the path in `given`."""
    if isinstance(stored, dict) and isinstance(given, dict) and stored.get("type") == given.get("type"):
        return {name: with_moved_paths(value, given.get(name)) for name, value in stored.items()}
    if isinstance(stored, list) and isinstance(given, list) and len(stored) == len(given):
        return list(map(with_moved_paths, stored, given))
    has_moved = isinstance(stored, str) and is_existing_path(given) and not is_existing_path(stored)
    return given if has_moved else stored
