"""Read, override, validate."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from ds_train.config import deepspeed_json
from ds_train.config.component import Component, to_json
from ds_train.config.files import BUILT_IN, find_config, import_custom, read_config
from ds_train.config.overrides import Typed, as_mapping, override, untyped
from ds_train.config.schema import Config, Optim
from ds_train.config.validate import validate
from ds_train.errors import UserError
from ds_train.registry import TASKS


def load_config(name: str, options: Sequence[str] = (), ranks: int | None = 1) -> Config:
    """The checked config for a job of `ranks` processes, or for no job. `options` are KEY=VALUE overrides."""
    path = find_config(name)
    with errors_prefixed_with(name):
        values = read_values(path, options)
        claims = deepspeed_json.apply_to_config(values)
        config = validate_config(values)
        deepspeed_json.check_agreement(claims, config, config.data.accumulation(ranks) if ranks else None)
    return config


def read_values(path: Path, options: Sequence[str]) -> dict[str, Any]:
    """The file with its overrides and its short forms written out, not yet checked."""
    values = read_config(path, [field.name for field in dataclasses.fields(Config)])
    values.setdefault("work_dir", _default_work_dir(path))
    deepspeed_options = [option for option in options if option.startswith("engine.deepspeed.")]
    _spell_out_wandb(values)
    for option in options:
        if option not in deepspeed_options:
            override(values, option)
            _spell_out_wandb(values)
    deepspeed_json.inline(values, path.parent)  # So that an option can change one key of that file.
    for option in deepspeed_options:
        override(values, option)

    values["custom_imports"] = _module_names(values.get("custom_imports"))
    import_custom(values["custom_imports"], path.parent)
    values["init_from"] = _warm_starts(values.get("init_from"))
    return values


def _spell_out_wandb(values: dict[str, Any]) -> None:
    """`logging.wandb` may be a switch, as `logging.tensorboard` is."""
    if isinstance(section := as_mapping(values.get("logging")), dict) and isinstance(
        switch := untyped(section.get("wandb")), bool
    ):
        values["logging"] = section | {"wandb": {} if switch else None}


def load_task_section(name: str) -> dict[str, Any]:
    """`task`, `custom_imports` and any `data.train` of a config, which need have no more."""
    path = find_config(name)
    with errors_prefixed_with(name):
        values = read_config(path, [field.name for field in dataclasses.fields(Config)])
        import_custom(modules := _module_names(values.get("custom_imports")), path.parent)
        task = validate(Annotated[Component, TASKS], values.get("task"), "task")
        train = validate(dict[str, Any] | None, values.get("data"), "data") or {}
        train = validate(dict[str, Any] | None, train.get("train"), "data.train") or {}
    return {"task": to_json(task), "custom_imports": modules, "data": {"train": to_json(train)}}


@contextmanager
def errors_prefixed_with(name: str) -> Iterator[None]:
    """Put the config's name in front of the mistakes that are found in it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{name}: {error}") from error


def validate_config(values: dict[str, Any]) -> Config:
    optim = as_mapping(values.get("optim"))
    if not isinstance(optim, dict):
        return validate(Config, values)
    # What the networks share is checked first, so that a mistake in it is reported once.
    config = validate(Config, values | {"optim": _shared(optim)})
    return dataclasses.replace(config, optim=validate_optim(optim))


def validate_optim(value: Any) -> Optim:
    if not isinstance(optim := as_mapping(value), dict):
        return validate(Optim, value, "optim")
    common, overrides = validate(Optim, _shared(optim), "optim"), as_mapping(optim.get("nets", {}))
    if isinstance(overrides, dict):
        overrides = {net: _overlay(_shared(optim), as_mapping(own)) for net, own in overrides.items()}
    return dataclasses.replace(common, nets=validate(dict[str, Optim] | None, overrides, "optim.nets") or {})


def _shared(optim: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in optim.items() if name != "nets"}


def _overlay(shared: dict[str, Any], own: Any) -> Any:
    """One network's `optim`. Another optimizer or schedule does not inherit the first one's arguments."""
    if not isinstance(own, dict):
        return own
    if own.get("type", shared["type"]) != shared["type"]:
        general = {"lr", *(field.name for field in dataclasses.fields(Optim))}
        shared = {name: value for name, value in shared.items() if name in general}
    schedules = [as_mapping(each.get("schedule")) for each in (shared, own)]
    if all(isinstance(schedule, dict) for schedule in schedules) and "type" not in schedules[1]:
        own = own | {"schedule": schedules[0] | schedules[1]}
    return shared | own


def _module_names(value: Any) -> list[str]:
    """`custom_imports` is a list of names, or mmengine's `dict(imports=[...])`."""
    if isinstance(value := as_mapping(value), dict):
        if untyped(value.get("allow_failed_imports")) or set(value) - {"imports", "allow_failed_imports"}:
            raise UserError("custom_imports: write dict(imports=[...]). Every import must succeed.")
        value = value.get("imports")
    return validate(list[str] | None, value, "custom_imports") or []


def _warm_starts(value: Any) -> list[Any]:
    """`init_from` is a path, a dict with a path, or a list of these."""
    if isinstance(value, Typed):
        value = None if value.is_none() else value.items() if value.startswith("[") else value
    sources = map(as_mapping, value if isinstance(value, list | tuple) else [] if value is None else [value])
    return [
        each if isinstance(each, dict) else {"path": str(each) if isinstance(each, Path) else each}
        for each in sources
    ]


def uses_default_work_dir(config: Config, path: Path, options: Sequence[str]) -> bool:
    """Tell whether the run folder is merely named after the config file, as other files' may be too."""
    is_chosen = any(option.partition("=")[0].strip() == "work_dir" for option in options)
    return not is_chosen and config.work_dir == _default_work_dir(path).absolute()


def _default_work_dir(path: Path) -> Path:
    """Name the run folder of a config file that sets none."""
    built_in = path.resolve().is_relative_to(BUILT_IN)
    return Path("runs", path.parent.name if built_in else "", path.stem)
