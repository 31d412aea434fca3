"""Defines `Component`, the validated form of a config's `dict(type=..., ...)`, and builds objects from it.

`to_json` turns a validated config back into plain JSON values.
"""

import copy
import dataclasses
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ds_train.config.lengths import Length
from ds_train.config.standardise import standardise
from ds_train.errors import UserError
from ds_train.task import Task


@dataclass(frozen=True)
class Component:
    """A registered class or function with its validated arguments, which has not been called yet."""

    key: str
    """Its dotted place in the config, for messages."""
    type: str
    """The name under which `factory` is registered."""
    factory: Callable[..., Any]
    arguments: dict[str, Any]
    """The validated arguments. They may hold further components, such as a task's model."""

    def build(self, **supplied: Any) -> Any:
        """Build the nested components, and then call the factory with them."""
        return self.call(_build_nested(self.arguments), **supplied)

    def default_switches(self) -> set[str]:
        """Name the boolean arguments that have the factory's default value."""
        parameters = inspect.signature(self.factory).parameters.items()
        defaults = {name: spec.default for name, spec in parameters if isinstance(spec.default, bool)}
        return {name for name in defaults if self.arguments.get(name) is defaults[name]}

    def call(self, arguments: dict[str, Any], **supplied: Any) -> Any:
        """Call the factory with built arguments, and with those of `supplied` that its signature names."""
        parameters = inspect.signature(self.factory).parameters
        accepted = {name: value for name, value in supplied.items() if name in parameters}
        try:
            return self.factory(**arguments, **accepted)
        except (UserError, ValueError) as error:
            raise UserError(f"{self.key}: {error}") from error


def build_task(component: Component) -> tuple[Task, dict[str, str]]:
    """Build the task. Also return, for each network that the config built, the argument that passed it in."""
    task = component.call(arguments := _build_nested(component.arguments))
    if not isinstance(task, Task) or not getattr(task, "nets", None):
        raise UserError(f"task: {component.type} must subclass ds_train.task.Task, and set `nets`.")
    for module in task.nets.values():
        standardise(module)
    return task, {net: name for net in task.nets for name in arguments if arguments[name] is task.nets[net]}


def _build_nested(value: Any) -> Any:
    """Return a copy of `value` in which every component, at any depth, has been built."""
    if isinstance(value, Component):
        return value.build()
    if type(value) is dict:
        return {name: _build_nested(item) for name, item in value.items()}
    if type(value) is list:
        return [_build_nested(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        section = copy.copy(value)  # Its constructor has run already, and may not be safe to run again.
        for field in dataclasses.fields(value):
            object.__setattr__(section, field.name, _build_nested(getattr(value, field.name, None)))
        return section
    return value


def to_json(value: Any) -> Any:
    """Convert any part of a validated config to the values that a JSON config would have for it."""
    if isinstance(value, Component):
        return {"type": value.type, **to_json(value.arguments)}
    if isinstance(value, Length | os.PathLike):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        section: dict[str, Any] = {}
        for field in dataclasses.fields(value):
            item = to_json(getattr(value, field.name))
            section.update(item if field.metadata.get("inline") else {field.name: item})
        return section
    if isinstance(value, dict):
        return {str(name): to_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else repr(value)


def flattened(value: Any, key: str = "") -> dict[str, str]:
    """Flatten a JSON config to dotted keys, with each value as text."""
    if not (isinstance(value, dict) and value):
        return {key: str(value)}
    parts = (flattened(item, f"{key}.{name}" if key else name) for name, item in value.items())
    return {name: text for part in parts for name, text in part.items()}
