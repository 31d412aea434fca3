"""Builds a stored model's task, and fills its networks."""

import dataclasses
import inspect
import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import nn

from ds_train.checkpoint.sources import open_model
from ds_train.checkpoint.stored import UNNAMED, StoredModel, Weights, clips_of
from ds_train.config.component import Component, build_task
from ds_train.config.load import blame, load_task_section
from ds_train.config.validate import validate
from ds_train.errors import UserError, some, suggest
from ds_train.registry import TASKS
from ds_train.task import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    task: Task
    net: str
    weights: Weights

    @property
    def module(self) -> nn.Module:
        return self.task.nets[self.net]


def with_config(stored: StoredModel, config: str | None) -> StoredModel:
    """`config` imports the user's modules, and gives the architecture if the files have none."""
    if config is None:
        return stored
    given, known = load_task_section(config), {} if stored.assumed else stored.config
    clips = clips_of(given, getattr(TASKS.find(given["task"]["type"]), "options_from_data", ()))
    clips = clips | stored.clips if stored.is_ours else stored.clips | clips
    return dataclasses.replace(stored, config=given | known, clips=clips, assumed=None)


def task_component(stored: StoredModel) -> Component:
    if "task" not in stored.config:
        raise UserError(
            f"{stored.path} holds weights but not their architecture. Give the command --config CONFIG, or "
            "make an export with `ds-train convert --config CONFIG`."
        )
    if stored.assumed:
        log.warning("%s does not tell %s. If that is wrong, give --config.", stored.path, stored.assumed)
    try:
        with blame(str(stored.path)):
            return validate(Annotated[Component, TASKS], stored.config["task"], "task")
    except UserError as error:
        raise UserError(f"{error}{import_hint(stored.config)}") from None


def import_hint(config: Mapping[str, Any]) -> str:
    """Stored files name the modules that they need, but never make us import one."""
    missing = [module for module in config.get("custom_imports", []) if module not in sys.modules]
    hint = f"\nIt needs your own code: import {', '.join(missing)} first, or give its config as --config."
    return hint if missing else ""


def build_for(stored: StoredModel, net: str | None, *, ema: bool) -> Loaded:
    """The task with the wanted network, not yet filled, and without the optional modules of its config.

    Those would cost time and, for LPIPS, a download.
    """
    component, source = task_component(stored), stored.choose(net)
    net = net if source == UNNAMED else source
    parameters = inspect.signature(component.factory).parameters
    optional = [name for name in parameters if parameters[name].default is None and name != net]
    needed = {
        name: value
        for name, value in component.arguments.items()
        if not (name in optional and isinstance(value, Component))
    }
    task, _ = build_task(dataclasses.replace(component, arguments=needed))
    if net is not None and net not in task.nets:
        task, _ = build_task(component)
    net = net or next(iter(task.nets))
    if net not in task.nets:
        raise UserError(f"{component.type} has no network {net!r}. {suggest(net, task.nets)}")
    return Loaded(task, net, fitted(stored, task.nets[net], stored.weights(source, ema=ema)))


def fitted(stored: StoredModel, module: nn.Module, weights: Weights) -> Weights:
    """Exactly the module's state dict. A tensor left random would go unnoticed, so that is an error."""
    own = module.state_dict(keep_vars=True)
    tied = {id(own[name]): weights[name] for name in own if name in weights}  # Some files name those once.
    problems = {
        "lacks": [name for name in own if id(own[name]) not in tied],
        "has no place for": [name for name in weights if name not in own],
        "has another shape for": [n for n in own if n in weights and weights[n].layout.shape != own[n].shape],
    }
    if listed := [f"it {problem} {some(names)}" for problem, names in problems.items() if names]:
        hint = (
            "\nIf another file has the rest, `ds-train convert FIRST SECOND FOLDER` lays one over the other."
        )
        raise UserError(
            f"{stored.path} does not fit the config's {type(module).__name__}: {'; '.join(listed)}."
            + hint * (len(listed) == 1 and bool(problems["lacks"]))
        )
    return {name: weights.get(name, tied[id(own[name])]) for name in own}


@torch.no_grad()
def fill(module: nn.Module, weights: Weights) -> nn.Module:
    for name, tensor in module.state_dict().items():
        tensor.copy_(weights[name].read())
    return module.eval()


def load_model(name: str, *, net: str | None, ema: bool) -> nn.Module:
    with torch.random.fork_rng(devices=[]):  # Loading should not move the caller's random numbers.
        loaded = build_for(open_model(name), net, ema=ema)
    return fill(loaded.module, loaded.weights)
