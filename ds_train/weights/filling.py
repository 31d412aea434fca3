"""Gives a built task the weights of a stored model. Nothing that stays random can be used."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ds_train.config.schema import InitFrom
from ds_train.config.standardise import HALF, standardise
from ds_train.errors import UserError, first_few
from ds_train.storage.module_state import saved_tensors
from ds_train.task import Task
from ds_train.weights.matching import load_weights
from ds_train.weights.stored import StoredModel, Weights
from ds_train.weights.unstored import changed_helpers, finishes_weights, may_lack_finishing, unstored_parts
from ds_train.weights.warm_start import load_initial_weights, load_pretrained


def fill(stored: StoredModel, module: nn.Module, weights: Weights) -> nn.Module:
    """Load exactly the module's tensors. One left random would go unnoticed, so that is an error."""
    own = saved_tensors(module)
    if stored.is_ours and any(_would_round(own[name], weights, name) for name in own):
        standardise(module, widen=True)  # The run's config had thawed them.
    try:
        fit = load_weights(module, weights, is_ours=stored.is_ours)
    except UserError as error:
        raise UserError(f"{stored.path}: {error}") from None
    reached = {own[name] for name in (*fit.loaded, *fit.mismatched)}  # Some files name a tied tensor once.
    problems = {
        "lacks": [name for name, tensor in own.items() if tensor not in reached],
        "has no place for": fit.unused,
        "has another shape for": list(fit.mismatched),
    }
    if listed := [f"it {problem} {first_few(names)}" for problem, names in problems.items() if names]:
        hint = (
            "\nIf another file has the rest, `ds-train convert FIRST SECOND FOLDER` lays one over the other."
        )
        raise UserError(
            f"{stored.path} does not fit the config's {type(module).__name__}: {'; '.join(listed)}."
            + hint * (len(listed) == 1 and bool(problems["lacks"]))
        )
    return module.eval()


def _would_round(tensor: Tensor, weights: Weights, name: str) -> bool:
    if tensor.dtype not in HALF or name not in weights or weights[name].layout.dtype != torch.float32:
        return False
    values = weights[name].read()
    return not values.to(tensor.dtype).float().equal(values)


def check_holds_main(stored: StoredModel, task: Task, purpose: str) -> None:
    if (main := next(iter(task.nets))) not in _sources(stored, task):
        raise UserError(f"{stored.path} holds only {', '.join(stored.nets)}, and {purpose} needs {main}.")


def fill_nets(stored: StoredModel, task: Task, *, ema: bool) -> None:
    for net, source in _sources(stored, task).items():
        fill(stored, task.nets[net], stored.weights(source, ema=ema))


def fill_helpers(stored: StoredModel, task: Task, *, is_same_task: bool) -> None:
    """Fill what the stored model does not hold as the run did, or make it refuse to run. Call it first."""
    held = _sources(stored, task)
    kept = {tensor for net in held for tensor in saved_tensors(task.nets[net]).values()}
    unusable: list[tuple[nn.Module, str]] = []
    for part in unstored_parts(task, held):
        try:
            load_pretrained(part, set())
        except UserError as error:  # Only training may have needed it.
            unusable.append(
                (part.module, f"{error} If it has moved, give a config that says where as --config.")
            )
    if finishes_weights(task) and may_lack_finishing(task, stored.origin):
        with suppress(UserError):
            load_initial_weights(task, [InitFrom(**source) for source in stored.config.get("init_from", [])])
    for name in changed_helpers(task, stored.origin) if stored.origin and is_same_task else []:
        reason = f"The helper {name} lacks the weights that {stored.path} was trained with. Restore them."
        unusable.append((task.helpers[name], reason))
    for net in (net for net in task.nets if net not in held):
        reason = f"{stored.path} lacks the network {net}, which the task uses. Name its run instead."
        unusable.append((task.nets[net], reason))
    for module, reason in unusable:
        _refuse_calls(module, reason, kept)


def move_to(task: Task, device: torch.device) -> None:
    for module in (*task.nets.values(), *task.helpers.values()):
        module.to(device).eval()


def _sources(stored: StoredModel, task: Task) -> dict[str, str]:
    """Return the stored network for each of the task's that has one. One without a name is the main one."""
    main = next(iter(task.nets))
    return {source or main: source for source in stored.nets if (source or main) in task.nets}


@torch.no_grad()
def _refuse_calls(module: nn.Module, reason: str, kept: Iterable[Tensor]) -> None:
    def refuse(*_: Any) -> None:
        raise UserError(reason)

    spared = set(kept)
    for part in module.modules():
        if own := {*part.parameters(recurse=False), *part.buffers(recurse=False)} - spared:
            part.register_forward_pre_hook(refuse)
            for tensor in (tensor for tensor in own if tensor.is_floating_point()):
                tensor.fill_(torch.nan)  # For code that reads a weight without calling its module.
