"""`ds-train check`: all that would keep a job from starting, in one message."""

import dataclasses
import logging
import os
import shutil
import traceback
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from ds_train.checkpoint.folder import RunFolder
from ds_train.checkpoint.run_identity import check_run_folder, clash_in_default_folder
from ds_train.commands.check.trial import try_job
from ds_train.commands.plan.command import kept_at_once, size
from ds_train.commands.plan.state import checkpoint_bytes, count_nets
from ds_train.config import deepspeed_json
from ds_train.config.component import build_task
from ds_train.config.deepspeed_settings import check_settings
from ds_train.config.files import find_config
from ds_train.config.load import (
    errors_prefixed_with,
    read_values,
    uses_default_work_dir,
    validate_config,
    validate_optim,
)
from ds_train.config.overrides import as_mapping
from ds_train.config.schema import Config, Data
from ds_train.config.validate import validate
from ds_train.config.workload import build_datasets, check_batch
from ds_train.data.batches import tensors_in
from ds_train.data.loader import Samples, read_batch
from ds_train.data.order import Draw, MicroBatch, seed_host, stable_hash
from ds_train.distributed.ranks import Ranks
from ds_train.engine.unsupported import tensors_without_values
from ds_train.errors import UserError
from ds_train.storage.writing import lock_holder
from ds_train.task import Task
from ds_train.training.setup import Setup, finish_setup, resume_from, unknown_names
from ds_train.weights.unstored import load_unstored_weights
from ds_train.weights.warm_start import load_initial_weights

log = logging.getLogger(__name__)

Result = TypeVar("Result")
SPLITS = ("train", "val", "test")


class Problems(list[str]):
    def attempt(self, work: Callable[[], Result], where: str = "") -> Result | None:
        try:
            return work()
        except UserError as error:
            found = str(error)
        except Exception as error:  # In a user's own code, most likely. The other checks can still run.
            found = "".join(traceback.format_exception(error, limit=-2)).rstrip()
        self.append(found if found.startswith(where) else f"{where}: {found}")
        return None


def check(name: str, options: Sequence[str], ranks: int) -> None:
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # A login node has no GPU, and the job's will.
    path, problems = find_config(name), Problems()
    with errors_prefixed_with(name):
        values = read_values(path, options)
    claims = problems.attempt(partial(deepspeed_json.apply_to_config, values)) or []
    config = problems.attempt(partial(validate_config, values))
    if is_whole := config is not None:
        problems.attempt(
            partial(deepspeed_json.check_agreement, claims, config, _accumulation(config, ranks))
        )
    config = config or _sound_parts(values)
    problems.attempt(partial(config.data.accumulation, ranks))
    problems.attempt(partial(check_settings, config.engine, cuda=True))
    if config.work_dir:
        problems.attempt(partial(_check_folder, config.work_dir, path), "work_dir")
    if is_whole and uses_default_work_dir(config, path, options):
        problems += filter(None, [clash_in_default_folder(RunFolder(config.work_dir), path, config)])

    seed_host(stable_hash(config.seed, "task"))
    built = problems.attempt(partial(build_task, config.task), "task") if config.task else None
    task, arguments = built or (None, {})
    datasets = {}
    for split in (split for split in SPLITS if getattr(config.data, split)):
        if dataset := problems.attempt(partial(_tried, config, task, split), f"data.{split}"):
            datasets[split] = dataset
    if task:
        held_out = [
            split for split in SPLITS[1:] if _section(values, "data").get(split) not in (None, "None")
        ]
        problems += unknown_names(config, task, held_out)
        problems += (unbuilt := list(tensors_without_values(task)))
        if not (unbuilt or (config.work_dir and RunFolder(config.work_dir).checkpoints.newest_first())):
            problems.attempt(partial(load_initial_weights, task, config.init_from))
    if task and is_whole and not problems:  # What is left needs all the parts.
        setup = problems.attempt(partial(finish_setup, config, task, arguments, datasets, cuda=False))
        if setup:
            problems.attempt(partial(_try_start, name, options, setup, ranks))
            if not problems:
                return _summarise(name, setup, ranks)
    listed = ("- " + each.replace("\n", "\n  ") for each in dict.fromkeys(problems))
    raise UserError("\n".join([f"{name} cannot start:", *listed]))


def _try_start(name: str, options: Sequence[str], setup: Setup, ranks: int) -> None:
    if resumption := resume_from(setup, RunFolder(setup.config.work_dir), None, Ranks()):
        load_unstored_weights(setup, resumption)
    try_job(name, options, setup, ranks, resumption)


def _accumulation(config: Config, ranks: int) -> int | None:
    return None if config.data.micro_batches % ranks else config.data.accumulation(ranks)


def _section(values: dict[str, Any], name: str) -> dict[str, Any]:
    return section if isinstance(section := as_mapping(values.get(name)), dict) else {}


def _sound_parts(values: dict[str, Any]) -> Config:
    """A config for the checks that can still run. A faulty part is at its default, or else None."""

    def sound(kind: type, given: dict[str, Any], prefix: str) -> dict[str, Any]:
        hints, parts = typing.get_type_hints(kind, include_extras=True), dict[str, Any]()
        for field in dataclasses.fields(kind):
            if field.default is field.default_factory is dataclasses.MISSING:
                parts[field.name] = None
            with suppress(UserError, KeyError):
                parts[field.name] = validate(hints[field.name], given[field.name], prefix + field.name)
        return parts

    data, parts = sound(Data, _section(values, "data"), "data."), sound(Config, values | {"optim": None}, "")
    with suppress(UserError):
        parts["optim"] = validate_optim(values.get("optim"))
    if not data["batch_size"] or data["batch_size"] % data.get("micro_batch_size", 1):
        data |= {"batch_size": 0}  # It divides over any ranks.
    parts["data"] = Data(**data)
    return Config(**parts)


def _check_folder(root: Path, config_file: Path) -> None:
    nearest = _nearest(root)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"{root} cannot be written, since {nearest} is no folder that you may write to.")
    check_run_folder(RunFolder(root), config_file)


def _nearest(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def _tried(config: Config, task: Task | None, split: str) -> Samples:
    """The data set, once a sample has gone through it and the task has accepted that."""
    dataset = build_datasets(config, (split,))[split]
    micro_batch, batch = read_batch(dataset, MicroBatch((Draw(0, 0),), 0))
    for failure in micro_batch.replaced.get(0, []):
        log.warning("data.%s: %s", split, failure)
    if task:
        check_batch(task, split, batch)
    items = batch.items() if isinstance(batch, Mapping) else [("", tensor) for tensor in tensors_in(batch)]
    shapes = [
        f"{key} {tuple(each.shape[1:])}".strip()
        for key, each in items
        if torch.is_tensor(each) and each.ndim > 1
    ]
    print(f"data.{split}: {len(dataset):,} samples. One has {', '.join(shapes) or 'no arrays'}.")
    return dataset


def _summarise(name: str, setup: Setup, ranks: int) -> None:
    config, data = setup.config, setup.config.data
    steps, each = (
        setup.clock.steps(config.train.length),
        checkpoint_bytes(config, count_nets(config, setup.task), ranks),
    )
    epochs = float(steps / setup.order.steps_per_epoch)
    print(
        f"Batch {data.batch_size} = {ranks} (ranks) x {data.accumulation(ranks)} (accumulation) x "
        f"{data.micro_batch_size}. {steps:,} steps are {epochs:,.1f} epochs."
    )
    free, needed = shutil.disk_usage(_nearest(config.work_dir)).free, each * (kept_at_once(config) or 2)
    if needed > free + each * len(RunFolder(config.work_dir).checkpoints.newest_first()):
        log.warning(
            "Warning: checkpoints will need %s, and %s has %s free.",
            size(needed),
            config.work_dir,
            size(free),
        )
    _warn(setup, ranks, steps)
    print(f"{name} is ready to run in {config.work_dir}.")


def _warn(setup: Setup, ranks: int, steps: int) -> None:
    """Warn of what may be no fault."""
    config, settings = setup.config, setup.config.logging
    if holder := lock_holder(config.work_dir):
        log.warning("Warning: %s is in use by %s, which must end first.", config.work_dir, holder)
    if settings.profile_steps and (
        max(settings.profile_steps) > steps or max(settings.profile_ranks, default=0) >= ranks
    ):
        log.warning(
            "Warning: logging.profile_steps or .profile_ranks names a step or a rank that the job lacks."
        )
