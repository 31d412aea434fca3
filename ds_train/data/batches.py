"""Collates samples into batches, and finds or replaces the tensors in a batch.

A batch may be any nesting of lists, tuples, mappings, dataclasses and other objects.
"""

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
    """Return the batch with `function` applied to each tensor, in containers of the same types.

    A container that holds no tensor is not copied.
    """
    # This maps an id to (value, result). Holding the value keeps its id from being reused.
    seen: dict[int, tuple[Any, Any]] = {}

    def mapped(value: Any) -> Any:
        if id(value) not in seen:
            # This first entry ends the recursion if an object refers to itself.
            seen[id(value)] = value, value
            seen[id(value)] = value, rebuilt(value)
        return seen[id(value)][1]

    def rebuilt(value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(value)
        if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
            return PackedSequence(mapped(value.data), value.batch_sizes, *map(mapped, value[2:]))
        children = _children(value)
        changed = {key: new for key, old in children.items() if (new := mapped(old)) is not old}
        return _with_children(value, children | changed) if changed else value

    return mapped(batch)


def tensors_in(batch: Batch) -> list[Tensor]:
    """List the tensors in a batch, each once."""
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(collect, batch)
    return tensors


def collate(samples: Sequence[Any]) -> Batch:
    """Stack samples as `default_collate` does, but also accept dataclasses and None at any depth."""
    first = samples[0]
    if all(sample is None for sample in samples):
        return None
    if not _has_dataclass_or_none(first):
        return default_collate(list(samples))
    rows = [_children(sample) for sample in samples]
    return _with_children(first, {key: collate([row[key] for row in rows]) for key in rows[0]})


def _has_dataclass_or_none(value: Any) -> bool:
    """Tell whether a value is or contains a dataclass or None, which `default_collate` refuses."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_dataclass_or_none, _children(value).values()))
    return value is None or dataclasses.is_dataclass(value)


def _children(value: Any) -> dict[Any, Any]:
    """Return a container's items or an object's attributes, by key. Anything else gives an empty dict."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, type | ModuleType | Enum | nn.Module) or callable(value):
        return {}
    names = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})


def _with_children(value: Any, children: dict[Any, Any]) -> Any:
    """Return a copy of `value` whose items or attributes are `children`, keyed as `_children` keys them."""
    if isinstance(value, list | tuple):
        items, is_named_tuple = children.values(), hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return type(value)(children)  # type: ignore[call-arg]
    result = copy.copy(value)
    for key, child in children.items():
        if isinstance(result, MutableMapping):
            result[key] = child
        else:
            object.__setattr__(result, key, child)  # A dataclass may be frozen.
    return result
