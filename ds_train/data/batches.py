"""Finds the tensors in a batch, whatever holds them: containers, mappings, dataclasses or other objects."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from enum import Enum
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from ds_train.task import Batch


def map_tensors(function: Callable[[Tensor], Tensor], batch: Batch) -> Batch:
    """Return a batch of the same types with each tensor replaced. What holds no tensor is not copied."""
    seen: dict[int, tuple[Any, Any]] = {}

    def mapped(value: Any) -> Any:
        if id(value) not in seen:
            seen[id(value)] = value, value  # An object may lead back to itself.
            seen[id(value)] = value, rebuilt(value)
        return seen[id(value)][1]

    def rebuilt(value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(value)
        if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
            return PackedSequence(mapped(value.data), value.batch_sizes, *map(mapped, value[2:]))
        parts = _parts(value)
        changed = {key: new for key, old in parts.items() if (new := mapped(old)) is not old}
        return _with_parts(value, parts | changed) if changed else value

    return mapped(batch)


def tensors_in(batch: Batch) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, batch)
    return found


def collate(samples: Sequence[Any]) -> Batch:
    """Stack samples as torch does. Dataclasses and None, which it refuses, may appear at any depth."""
    first = samples[0]
    if all(sample is None for sample in samples):
        return None
    if not _needs_own_rule(first):
        return default_collate(list(samples))
    columns = [_parts(sample) for sample in samples]
    return _with_parts(first, {key: collate([column[key] for column in columns]) for key in columns[0]})


def _needs_own_rule(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_needs_own_rule, _parts(value).values()))
    return value is None or dataclasses.is_dataclass(value)


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, type | ModuleType | Enum | nn.Module) or callable(value):
        return {}
    names = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})


def _with_parts(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(*parts.values()) if hasattr(value, "_fields") else type(value)(parts.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return type(value)(parts)  # type: ignore[call-arg]
    result = copy.copy(value)
    for key, part in parts.items():
        if isinstance(result, MutableMapping):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # A dataclass may be frozen.
    return result
