"""The memory of each setting, and the cheapest one that fits."""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from ds_train.commands.plan.activations import Activations, trace
from ds_train.commands.plan.meta_tensor_mode import MetaTensorMode
from ds_train.commands.plan.state import Net, State, checkpoint_bytes, count_nets, helper_bytes, state_of
from ds_train.config.component import build_task
from ds_train.config.schema import Config, Engine
from ds_train.config.workload import build_datasets, check_batches
from ds_train.data.loader import Samples
from ds_train.engine.unsupported import tensors_without_values
from ds_train.errors import UserError
from ds_train.task import Task

GIB = 2**30
USABLE, RESERVED = 0.9, GIB
"""The allocator's gaps take a share of a card, and CUDA, NCCL and cuDNN's work space a fixed part."""


@dataclass(frozen=True)
class Row:
    zero_stage: int
    activation_checkpointing: bool
    offload: str | None
    weights: int
    gradients: int
    optimizer: int
    ema: int
    activations: int | None
    temporary: int
    total: int
    host: int
    unsharded: int

    def fits(self, gib: float) -> bool:
        return max(self.total, self.unsharded) <= room(gib)


@dataclass(frozen=True)
class Estimate:
    nets: list[Net]
    rows: list[Row]
    """The cheapest first: offload costs the most time, then recomputing, then each higher stage."""
    checkpoint: int
    unknown: str | None
    """Why there are no activations."""


def room(gib: float) -> float:
    return USABLE * gib * GIB - RESERVED


def weightless_task(config: Config) -> tuple[Task, list[Net], MetaTensorMode]:
    try:
        with (mode := MetaTensorMode()).building():
            task = build_task(config.task)[0]
    except (
        Exception
    ):  # Its constructor needs the values, as `from_pretrained` does. A true fault comes again.
        task, mode = build_task(config.task)[0], MetaTensorMode()
    if unbuilt := "\n".join(tensors_without_values(task)):
        raise UserError(unbuilt)
    mode.empty([*task.nets.values(), *task.helpers.values()])
    return task, count_nets(config, task), mode


def estimate(config: Config, ranks: int) -> Estimate:
    task, nets, _ = weightless_task(config)
    passes, unknown = dict[bool, Activations](), None
    try:
        datasets = build_datasets(config, ("train",))
        check_batches(task, datasets)
        passes = {each: trace_passes(config, datasets["train"], each) for each in (False, True)}
    except UserError as error:
        unknown = str(error)
    rows = [
        _row(engine, state, passes.get(engine.activation_checkpointing))
        for engine in _settings(config.engine)
        for state in [state_of(dataclasses.replace(config, engine=engine), nets, helper_bytes(task), ranks)]
    ]
    return Estimate(nets, rows, checkpoint_bytes(config, nets, ranks), unknown)


def trace_passes(config: Config, dataset: Samples, checkpointing: bool) -> Activations:
    task, _, mode = weightless_task(config)
    try:
        return trace(config, task, dataset, mode, checkpointing=checkpointing)
    except Exception as error:  # It is the task's own code that runs.
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"The task's loss fails on a trial run, from a bug or because the weights had no values: {reason}"
        ) from None


def _settings(engine: Engine) -> Iterator[Engine]:
    offloads = dict.fromkeys([None, "optimizer", *([engine.offload] if engine.offload else []), "all"])
    for offload, checkpointing, stage in itertools.product(offloads, (False, True), range(4)):
        with suppress(UserError):
            changes = {"zero_stage": stage, "activation_checkpointing": checkpointing, "offload": offload}
            yield dataclasses.replace(engine, **changes)


def _row(engine: Engine, state: State, passes: Activations | None) -> Row:
    held = state.weights, state.gradients, state.optimizer, state.ema
    saved, more = (
        passes.saved if passes else 0,
        max(state.in_step, state.in_passes + (passes.peak if passes else 0)),
    )
    return Row(
        engine.zero_stage,
        engine.activation_checkpointing,
        engine.offload,
        *held,
        activations=saved if passes else None,
        temporary=more - saved,
        total=sum(held) + more,
        host=state.host,
        unsharded=state.unsharded,
    )
