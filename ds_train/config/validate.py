"""Checks a config against type annotations: those of the schema, and those of registered constructors."""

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
from ds_train.config.overrides import Typed, as_mapping, unambiguous, untyped
from ds_train.errors import UserError, joined_with_or, suggest
from ds_train.registry import MODELS, LazyRegistry

_PYDANTIC = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)


def validate(annotation: Any, value: Any, key: str = "") -> Any:
    """`value` as `annotation` wants it, or a `UserError` with a line for every mistake in it."""
    kind, *notes = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if kind in (Any, Parameter.empty):
        return unambiguous(value, key)
    if origin in (Union, UnionType) and NoneType in arguments:
        if value is None or (isinstance(value, Typed) and value.is_none()):
            return None
        if len(arguments) == 2 and not notes:
            return validate(next(option for option in arguments if option is not NoneType), value, key)
    if kind is Component:
        return _component(notes[0], value, key)
    if origin is kind and inspect.isclass(kind) and issubclass(kind, nn.Module):
        return _component(MODELS, value, key)
    if inspect.isclass(kind) and dataclasses.is_dataclass(kind) and kind is not Length:
        return _section(kind, value, key)
    if origin in (dict, Mapping):
        item_kind = arguments[1] if arguments else Any
        given = _mapping(value, key)
        return _all({name: partial(validate, item_kind, given[name], f"{key}.{name}") for name in given})
    if origin in (list, Sequence):
        item_kind = arguments[0] if arguments else Any
        items = value.items() if isinstance(value, Typed) else value
        items = items if isinstance(items, list | tuple) else [items]
        checks = {i: partial(validate, item_kind, item, f"{key}.{i}") for i, item in enumerate(items)}
        return list(_all(checks).values())
    return _leaf(annotation, value, key)


def validate_options(
    function: Callable[..., Any], given: dict[str, Any], key: str, supplied: Iterable[str]
) -> dict[str, Any]:
    """Keyword arguments for a function, from a command line."""
    return _arguments(_parameters(function, supplied), given, key)


def _all(checks: Mapping[Any, Callable[[], Any]], problems: Iterable[str] = ()) -> dict[Any, Any]:
    """Run every check, so that one message can list every mistake."""
    results, problems = {}, list(problems)
    for name, check in checks.items():
        try:
            results[name] = check()
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n".join(problems))
    return results


def _mapping(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(mapping := as_mapping(value), dict):
        raise UserError(f"{key}={value!r}: expected a dict.")
    return dict(mapping)


def _leaf(annotation: Any, value: Any, key: str) -> Any:
    readings = [untyped(value)]
    if isinstance(value, Typed):
        readings = [value.text(), value.guess(), [item.text() for item in value.items()]]
        if isinstance(readings[1], list | dict):  # In brackets, it is text only where nothing else fits.
            readings.reverse()
    if isinstance(value, list):  # A YAML list of names, such as [none, 7].
        readings.append([item.text() if isinstance(item, Typed) else item for item in value])
    if isinstance(value, str):
        readings += [value.strip().lower(), Typed(value.strip()).guess()]
    if isinstance(untyped(value), bool) and not _admits(annotation, str) and not _admits(annotation, bool):
        raise UserError(f"{key}={value!r}: this setting is not a switch; give it a value.")
    adapter, failures = TypeAdapter(annotation, config=None if annotation is Length else _PYDANTIC), []
    for reading in readings:
        try:
            result = adapter.validate_python(reading)
        except ValidationError as error:
            failures.append(error)
        else:
            return result.expanduser().absolute() if isinstance(result, Path) else result
    reasons = [detail["msg"].removeprefix("Value error, ") for detail in failures[0].errors()]
    wanted = joined_with_or(
        dict.fromkeys(reason.replace("Input should be ", "expected ") for reason in reasons)
    )
    raise UserError(f"{key}={value!r}: {wanted.replace('or expected ', 'or ')}.")


def _admits(annotation: Any, kind: type) -> bool:
    if get_origin(annotation) is Literal:
        return any(type(choice) is kind for choice in get_args(annotation))
    return annotation is kind or any(_admits(argument, kind) for argument in get_args(annotation))


def _parameters(factory: Callable[..., Any], supplied: Iterable[str] = ()) -> dict[str, Parameter]:
    """What a config may pass to a factory, with annotations resolved."""
    annotated = factory.__init__ if inspect.isclass(factory) else factory
    try:
        hints = typing.get_type_hints(
            factory if dataclasses.is_dataclass(factory) else annotated, include_extras=True
        )
    except NameError:  # The annotations name something that only a type checker imports.
        hints = {}
    return {
        name: parameter.replace(annotation=hints.get(name, str if type(parameter.default) is str else Any))
        for name, parameter in inspect.signature(factory).parameters.items()
        if name not in supplied and parameter.kind is not Parameter.VAR_POSITIONAL
    }


def _arguments(parameters: dict[str, Parameter], given: dict[str, Any], key: str) -> dict[str, Any]:
    """Checked arguments, with the defaults that a resolved config can state."""
    named = {name: each for name, each in parameters.items() if each.kind is not Parameter.VAR_KEYWORD}
    prefix = f"{key}." if key else ""
    problems, checks = [], {}
    for name, value in given.items():
        if name in named or len(named) < len(parameters):
            kind = named[name].annotation if name in named else Any
            checks[name] = partial(validate, kind, value, f"{prefix}{name}")
        else:
            problems.append(f"{prefix}{name}: unknown key. {suggest(str(name), named)}")
    for name, parameter in named.items():
        misspelt = any(repr(name) in problem for problem in problems)
        if name not in given and parameter.default is Parameter.empty and not misspelt:
            problems.append(f"{prefix}{name}: this key is required.")
    plain = (NoneType, str, int, float, tuple, Length)
    defaults = {name: each.default for name, each in named.items() if isinstance(each.default, plain)}
    return defaults | _all(checks, problems)


def _find(catalog: LazyRegistry, given: dict[str, Any], key: str) -> tuple[str, Callable[..., Any]]:
    """Take `type` out of `given`, and return its registered spelling and its factory."""
    if "type" not in given:
        raise UserError(f"{key}.type: this key is required, and names the {catalog.name}.")
    wanted = validate(str, given.pop("type"), f"{key}.type").strip()
    try:
        factory = catalog.find(wanted)
    except UserError as error:
        raise UserError(f"{key}.type: {error}") from None
    return next(name for name, known in catalog.module_dict.items() if known is factory), factory


def _component(catalog: LazyRegistry, value: Any, key: str) -> Component:
    given = _mapping(value, key)
    name, factory = _find(catalog, given, key)
    arguments = _arguments(_parameters(factory, catalog.supplied), given, key)
    try:  # What a factory would look up elsewhere, it may put into the resolved config.
        return Component(key, name, factory, getattr(factory, "complete_arguments", dict)(arguments))
    except UserError as error:
        raise UserError(f"{key}: {error}") from None


def _section(section: type, value: Any, key: str) -> Any:
    """A dataclass. The keys of a component that it marks as inline stand among its own."""
    given, own = _mapping(value, key), _parameters(section)
    inline = next((each.name for each in dataclasses.fields(section) if each.metadata.get("inline")), None)
    if inline is None:
        return section(**_arguments(own, given, key))
    catalog = get_args(own.pop(inline).annotation)[1]
    name, factory = _find(catalog, given, key)
    arguments = _arguments(_parameters(factory, catalog.supplied) | own, given, key)
    kept = {each: arguments.pop(each) for each in own if each in arguments}
    return section(**kept, **{inline: Component(key, name, factory, arguments)})
