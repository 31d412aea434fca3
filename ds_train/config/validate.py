"""Checks config values against type annotations, and converts them to those types.

The annotations are those of the dataclasses in schema.py, and those of the registered constructors that a
`type` key names. `RawText` values are text from the command line or from YAML, whose meaning depends on the
annotation (see overrides.py).
"""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from inspect import Parameter
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError
from torch import nn

from ds_train.config.component import Component
from ds_train.config.lengths import Length
from ds_train.config.overrides import RawText, as_mapping, guess_unambiguously, means_none, with_guessed_types
from ds_train.errors import UserError, joined_with_or, suggest
from ds_train.registry import MODELS, LazyRegistry

_PYDANTIC = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)


def validate(annotation: Any, value: Any, key: str = "") -> Any:
    """Return `value` converted to `annotation`, or raise `UserError` with a line for every mistake in it.

    `key` is the value's dotted config key, for the messages.
    """
    kind, *metadata = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if kind in (Any, Parameter.empty):
        return guess_unambiguously(value, key)
    if origin in (Union, UnionType) and NoneType in arguments:
        if means_none(value):
            return None
        if len(arguments) == 2 and not metadata:
            return validate(next(option for option in arguments if option is not NoneType), value, key)
    if kind is Component:
        return _validate_component(metadata[0], value, key)
    if origin is kind and inspect.isclass(kind) and issubclass(kind, nn.Module):
        return _validate_component(MODELS, value, key)
    if inspect.isclass(kind) and dataclasses.is_dataclass(kind) and kind is not Length:
        return _validate_section(kind, value, key)
    if origin in (dict, Mapping):
        item_kind = arguments[1] if arguments else Any
        given = _require_dict(value, key)
        return _run_all({name: partial(validate, item_kind, given[name], f"{key}.{name}") for name in given})
    if origin in (list, Sequence):
        item_kind = arguments[0] if arguments else Any
        items = value.as_list() if isinstance(value, RawText) else value
        items = items if isinstance(items, list | tuple) else [items]
        checks = {i: partial(validate, item_kind, item, f"{key}.{i}") for i, item in enumerate(items)}
        return list(_run_all(checks).values())
    return _validate_leaf(annotation, value, key)


def validate_options(
    function: Callable[..., Any], given: dict[str, Any], key: str, supplied: Iterable[str]
) -> dict[str, Any]:
    """Validate command-line options as keyword arguments of `function`, other than those in `supplied`."""
    return _validate_arguments(_parameters(function, supplied), given, key)


def _run_all(checks: Mapping[Any, Callable[[], Any]], problems: Iterable[str] = ()) -> dict[Any, Any]:
    """Run every check and return the results by name.

    One `UserError` lists all failures, after `problems`.
    """
    results, problems = {}, list(problems)
    for name, check in checks.items():
        try:
            results[name] = check()
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n".join(problems))
    return results


def _require_dict(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(mapping := as_mapping(value), dict):
        raise UserError(f"{key}={value!r}: expected a dict.")
    return dict(mapping)


def _validate_leaf(annotation: Any, value: Any, key: str) -> Any:
    """Validate a value with pydantic.

    Text has several possible readings, of which the first valid one wins.
    """
    readings = [with_guessed_types(value)]
    is_switch = isinstance(readings[0], bool)
    if isinstance(value, RawText):
        readings = [value.text(), value.guess(), [item.text() for item in value.as_list()]]
        if isinstance(readings[1], list | dict):  # Text in brackets stays text only if nothing else fits.
            readings.reverse()
    if isinstance(value, list):  # In a YAML list such as [none, 7], the items may be meant as names.
        readings.append([item.text() if isinstance(item, RawText) else item for item in value])
    if isinstance(value, str):
        readings += [value.strip().lower(), RawText(value.strip()).guess()]
    if is_switch and not _admits(annotation, str) and not _admits(annotation, bool):
        raise UserError(f"{key}={value!r}: this setting is not a switch; give it a value.")
    adapter, failures = TypeAdapter(annotation, config=None if annotation is Length else _PYDANTIC), []
    for reading in readings:
        try:
            result = adapter.validate_python(reading)
        except ValidationError as error:
            failures.append(error)
        else:
            return result.expanduser().absolute() if isinstance(result, Path) else result
    reasons = [
        detail["msg"].removeprefix("Value error, ").replace("Input should be ", "expected ")
        for detail in failures[0].errors()
    ]
    wanted = joined_with_or(dict.fromkeys(reasons))
    raise UserError(f"{key}={value!r}: {wanted.replace('or expected ', 'or ')}.")


def _admits(annotation: Any, kind: type) -> bool:
    """Tell whether the annotation mentions this type, or a literal of it."""
    if get_origin(annotation) is Literal:
        return any(type(choice) is kind for choice in get_args(annotation))
    return annotation is kind or any(_admits(argument, kind) for argument in get_args(annotation))


def _parameters(factory: Callable[..., Any], supplied: Iterable[str] = ()) -> dict[str, Parameter]:
    """Return the parameters that a config may pass to a class or function, with resolved annotations."""
    annotated = factory.__init__ if inspect.isclass(factory) else factory
    annotated = factory if dataclasses.is_dataclass(factory) else annotated
    try:
        hints = typing.get_type_hints(annotated, include_extras=True)
    except NameError:  # The annotations name something that only a type checker imports.
        hints = {}
    return {
        name: parameter.replace(annotation=hints.get(name, str if type(parameter.default) is str else Any))
        for name, parameter in inspect.signature(factory).parameters.items()
        if name not in supplied and parameter.kind is not Parameter.VAR_POSITIONAL
    }


def _validate_arguments(parameters: dict[str, Parameter], given: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the validated arguments, and also those defaults that are simple enough for config.json."""
    named = {name: spec for name, spec in parameters.items() if spec.kind is not Parameter.VAR_KEYWORD}
    takes_any_keyword = len(named) < len(parameters)
    prefix = f"{key}." if key else ""
    problems, checks = [], {}
    for name, value in given.items():
        if name in named or takes_any_keyword:
            kind = named[name].annotation if name in named else Any
            checks[name] = partial(validate, kind, value, f"{prefix}{name}")
        else:
            problems.append(f"{prefix}{name}: unknown key. {suggest(str(name), named)}")
    for name, parameter in named.items():
        # A required key that was just suggested for a misspelt key is not reported a second time.
        is_misspelt = any(repr(name) in problem for problem in problems)
        if name not in given and parameter.default is Parameter.empty and not is_misspelt:
            problems.append(f"{prefix}{name}: this key is required.")
    simple_types = (NoneType, str, int, float, tuple, Length)
    defaults = {name: spec.default for name, spec in named.items() if isinstance(spec.default, simple_types)}
    return defaults | _run_all(checks, problems)


def _pop_type(registry: LazyRegistry, given: dict[str, Any], key: str) -> tuple[str, Callable[..., Any]]:
    """Remove `type` from `given`, and return its name as registered and its class or function."""
    if "type" not in given:
        raise UserError(f"{key}.type: this key is required, and names the {registry.name}.")
    wanted = validate(str, given.pop("type"), f"{key}.type").strip()
    try:
        factory = registry.find(wanted)
    except UserError as error:
        raise UserError(f"{key}.type: {error}") from None
    return next(name for name, known in registry.module_dict.items() if known is factory), factory


def _validate_component(registry: LazyRegistry, value: Any, key: str) -> Component:
    """Validate a `dict(type=..., ...)` against the signature of the class or function that it names."""
    given = _require_dict(value, key)
    name, factory = _pop_type(registry, given, key)
    arguments = _validate_arguments(_parameters(factory, registry.supplied), given, key)
    try:  # `complete_arguments` adds what the factory would look up elsewhere, so that checkpoints store it.
        return Component(key, name, factory, getattr(factory, "complete_arguments", dict)(arguments))
    except UserError as error:
        raise UserError(f"{key}: {error}") from None


def _validate_section(section: type, value: Any, key: str) -> Any:
    """Build a dataclass from a dict.

    If one of its fields is a component marked "inline", as the optimizer is in `optim`, that component's
    `type` and arguments are written among the section's own keys.
    """
    given, fields = _require_dict(value, key), _parameters(section)
    inline = next((field.name for field in dataclasses.fields(section) if field.metadata.get("inline")), None)
    if inline is None:
        return section(**_validate_arguments(fields, given, key))
    registry = get_args(fields.pop(inline).annotation)[1]
    type_name, factory = _pop_type(registry, given, key)
    arguments = _validate_arguments(_parameters(factory, registry.supplied) | fields, given, key)
    field_values = {name: arguments.pop(name) for name in fields if name in arguments}
    return section(**field_values, **{inline: Component(key, type_name, factory, arguments)})
