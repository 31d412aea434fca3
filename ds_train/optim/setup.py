"""Builds the optimizer and the learning-rate schedule of one network."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ds_train.config.lengths import Clock
from ds_train.config.schema import Config
from ds_train.optim.schedules import Schedule, Timeline, constant
from ds_train.task import Task


@dataclass(frozen=True)
class NetSetup:
    """A network with its optimizer and schedule, before DeepSpeed wraps them."""

    name: str
    module: nn.Module
    optimizer: Optimizer
    schedule: Schedule
    ema_start: int | None
    """The update after which averaging starts, or None if this network keeps no moving average (EMA)."""


def set_up_net(
    net: str, groups: list[dict[str, Any]], task: Task, config: Config, clock: Clock, *, cuda: bool
) -> NetSetup:
    """Build the optimizer and the schedule of the network `net`, from its parameter `groups`."""
    optim, ema = config.optim.for_net(net), config.ema
    timeline = Timeline(clock, config.train.length, lambda step: task.active_net(step) == net)
    on_gpu = cuda and config.engine.offload not in ("optimizer", "all")
    return NetSetup(
        net,
        task.nets[net],
        optim.optimizer.build(params=groups, on_gpu=on_gpu),
        optim.schedule.build(timeline=timeline) if optim.schedule else constant(timeline),
        timeline.updates(ema.start) if ema and (ema.nets is None or net in ema.nets) else None,
    )
