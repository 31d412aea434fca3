"""Builds and checks all of a run that needs no process group, so that mistakes show before one starts."""

import logging
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from ds_train.checkpoint.origin import Origin
from ds_train.config.component import build_task
from ds_train.config.deepspeed_settings import check_settings
from ds_train.config.lengths import Clock
from ds_train.config.load import blame
from ds_train.config.schema import Config
from ds_train.config.standardise import standardise
from ds_train.data.loader import Samples, listing, read_batch, shapes_of
from ds_train.data.order import Draw, MicroBatch, TrainingOrder, mix, seed_host
from ds_train.data.overlap import check_disjoint
from ds_train.engine.batch_norm import synchronise_batch_norm
from ds_train.engine.blocks import marked
from ds_train.engine.groups import parameter_groups, unmatched_rules
from ds_train.engine.schedules import Schedule, Timeline, constant
from ds_train.engine.unsupported import tensors_without_values, unsupported
from ds_train.engine.watchdog import bounded
from ds_train.errors import UserError, suggest
from ds_train.task import Batch, Task

log = logging.getLogger(__name__)

DATA_FILE = "data.json"


@dataclass(frozen=True)
class NetPlan:
    name: str
    module: nn.Module
    argument: str | None
    """The task's argument that it is, if the config builds it."""
    optimizer: Optimizer
    schedule: Schedule
    ema_start: int | None
    """None if this network has no EMA."""


@dataclass(frozen=True)
class Plan:
    config: Config
    task: Task
    datasets: dict[str, Samples]
    """"train", and "val" and "test" if the config has them."""
    order: TrainingOrder
    clock: Clock
    nets: list[NetPlan]
    predict_options: dict[str, Any]
    """What the task has learnt of the data."""
    origin: Origin | None = None
    """Known once the first weights are loaded."""

    def listing(self, split: str) -> dict[str, Any]:
        return listing(self.datasets[split], self.config.data.micro_batch_size)


def make_plan(config: Config, *, cuda: bool) -> Plan:
    check_settings(config.engine, cuda=cuda)
    datasets = build_datasets(config, ("train", "val", "test"))
    seed_host(mix(config.seed, "task"))
    task, arguments = build_task(config.task)
    with bounded(config.train.hang_timeout):
        check_batches(task, datasets)
    return finish_plan(config, task, arguments, datasets, cuda=cuda)


def finish_plan(
    config: Config, task: Task, arguments: dict[str, str], datasets: dict[str, Samples], *, cuda: bool
) -> Plan:
    if not config.data.allow_overlap:
        check_disjoint(datasets)
    options = task.survey_data(datasets, score=config.evaluation.score, known={})
    _refuse(mismatches(config, task, [split for split in datasets if split != "train"]))
    _refuse(tensors_without_values(task))
    if config.engine.activation_checkpointing and not any(
        marked(net, "checkpointable") for net in task.nets.values()
    ):
        log.warning("engine.activation_checkpointing has no effect: no module has `checkpointable = True`.")
    if config.engine.sync_batch_norm:
        synchronise_batch_norm(task.nets.values(), cuda=cuda)
    order = training_order(config, datasets["train"])
    clock = Clock(order.steps_per_epoch)
    groups = {net: parameter_groups(net, module, config.optim.of(net)) for net, module in task.nets.items()}
    for module in task.nets.values():
        standardise(module)  # The groups may have thawed half-precision weights.
    _refuse(unsupported(task, config.engine))
    nets = [_plan_net(net, arguments.get(net), groups[net], task, config, clock, cuda) for net in task.nets]
    return Plan(config, task, datasets, order, clock, nets, options)


def _refuse(causes: Iterator[str]) -> None:
    if message := "\n".join(causes):
        raise UserError(message)


def training_order(config: Config, dataset: Samples) -> TrainingOrder:
    data, shapes = config.data, shapes_of(dataset, config.data.micro_batch_size)
    return TrainingOrder(len(dataset), data.batch_size, data.micro_batch_size, config.seed, shapes)


def build_datasets(config: Config, splits: tuple[str, ...]) -> dict[str, Samples]:
    datasets = {}
    for split in splits:
        if component := getattr(config.data, split):
            seed_host(mix(config.seed, "data", split))
            datasets[split] = component.build(training=split == "train")
            if isinstance(datasets[split], IterableDataset) or not isinstance(datasets[split], Sized):
                raise UserError(
                    f"data.{split}: {component.type} is an IterableDataset, or has no length. Its order "
                    "would depend on the number of ranks, and could not be resumed. Give it __len__ and "
                    "__getitem__ instead of __iter__."
                )
            if not len(datasets[split]):
                raise UserError(f"data.{split} has no samples.")
    return datasets


def check_batches(task: Task, datasets: dict[str, Samples]) -> None:
    for split, dataset in datasets.items():
        with blame(f"data.{split}"):
            check_batch(task, split, read_batch(dataset, MicroBatch((Draw(0, 0),), 0))[1])


def check_batch(task: Task, split: str, batch: Batch) -> None:
    task.check(batch, training=split == "train")
    if split != "train" and type(task).evaluate is Task.evaluate:
        raise UserError(f"{type(task).__name__} has no `evaluate`. Add one, or drop this set.")


def mismatches(config: Config, task: Task, held_out: list[str]) -> Iterator[str]:
    """Names in the config that the task does not have. `check` calls it without a faulty `optim`."""
    ema_nets = config.ema.nets if config.ema else None
    named = {
        "optim.nets": list(config.optim.nets) if config.optim else [],
        "ema.nets": ema_nets or [],
        "resume.reset_nets": [name for name in config.resume.reset_nets if name not in task.helpers],
        "init_from.nets": [net for source in config.init_from for net in source.nets or []],
    }
    for key, names in named.items():
        for name in (name for name in names if name not in task.nets):
            yield f"{key}: the task has no network {name!r}. {suggest(name, task.nets)}"
    if config.optim:
        yield from unmatched_rules(config.optim, task.nets)
    if best := config.evaluation.best:
        suffixes = ["", "_ema"] if config.ema and ema_nets != [] else [""]
        known = [f"{split}{end}/{name}" for split in held_out for end in suffixes for name in task.metrics]
        if best not in known:
            hint = (
                suggest(best, known) if known else "It takes data.val and a task with metrics; else set None."
            )
            yield f"evaluation.best={best!r} is not among this run's metrics. {hint}"


def _plan_net(
    net: str,
    argument: str | None,
    groups: list[dict[str, Any]],
    task: Task,
    config: Config,
    clock: Clock,
    cuda: bool,
) -> NetPlan:
    optim, ema = config.optim.of(net), config.ema
    timeline = Timeline(clock, config.train.length, lambda step: task.active_net(step) == net)
    on_gpu = cuda and config.engine.offload not in ("optimizer", "all")
    return NetPlan(
        net,
        task.nets[net],
        argument,
        optim.optimizer.build(params=groups, on_gpu=on_gpu),
        optim.schedule.build(timeline=timeline) if optim.schedule else constant(timeline),
        timeline.updates(ema.start) if ema and (ema.nets is None or net in ema.nets) else None,
    )
