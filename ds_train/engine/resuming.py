"""Chooses the checkpoint that a job goes on from, and decides whether the config may go on from it."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

from ds_train.checkpoint.folder import RunFolder
from ds_train.checkpoint.manifest import Damaged
from ds_train.checkpoint.read import Checkpoint
from ds_train.checkpoint.sources import checkpoint_candidates
from ds_train.config.component import to_json
from ds_train.config.schema import Config, Resume, Train
from ds_train.engine.plan import DATA_FILE, NetPlan, Plan
from ds_train.engine.ranks import Ranks
from ds_train.errors import UserError

log = logging.getLogger(__name__)

LINES_SHOWN = 8
FIXED_KEYS = ("seed", "data.batch_size")
"""The position in the sample order follows from these and the step."""


@dataclass(frozen=True)
class Resumption:
    checkpoint: Checkpoint
    nets: list[str]
    """Those that are restored. The others start afresh."""
    with_optimizer: bool


def find_resumption(plan: Plan, folder: RunFolder, chosen: Path | None, ranks: Ranks) -> Resumption | None:
    names = ranks.gather([path.name for path in folder.checkpoints.newest_first()])[0]
    own = [folder.checkpoints.root / name for name in names]
    candidates = own if chosen is None else checkpoint_candidates(chosen)
    if not candidates:
        return None
    shelves = folder.checkpoints.root.resolve(), folder.best.root.resolve()
    if own and candidates[0].resolve().parent not in shelves:
        raise UserError(
            f"--resume names another run's checkpoint, but {folder.root} has checkpoints of its own. Leave "
            "--resume out to go on from those, or choose another --work-dir."
        )
    checkpoint = _newest_whole(candidates, ranks)
    old, new = _with_defaults(checkpoint.manifest.config), to_json(plan.config)
    # The same command runs again after each preemption, so a reset that the checkpoint has seen is spent.
    options, spent = plan.config.resume, Resume(**old["resume"]) if chosen is None else Resume()
    nets = [net for net in plan.task.nets if net not in options.reset_nets or net in spent.reset_nets]
    resumption = Resumption(checkpoint, nets, not options.reset_optimizer or spent.reset_optimizer)

    changes = dict(_changes(old, new))
    if refusals := list(_refusals(plan, resumption, changes)):
        raise UserError(
            "\n".join(
                [f"This config cannot go on from {checkpoint.path}:", *(f"  {line}" for line in refusals)]
            )
            + "\nUndo the change, or start a new run in another --work-dir, with init_from set to this one."
        )
    log.info("Resuming from %s", checkpoint.path)
    for key, change in changes.items():
        log.info("  changed %s: %s", key, change)
    for name in [net.name for net in plan.nets if net.name not in nets]:
        log.info("  %s starts afresh", name)
    if "init_from" in changes and plan.config.init_from:
        log.warning("init_from is ignored, since this run has a checkpoint. Use another --work-dir for it.")
    if not resumption.with_optimizer:
        log.info("  the optimizers start afresh")
    return resumption


def _newest_whole(candidates: list[Path], ranks: Ranks) -> Checkpoint:
    """The ranks share the work of checking each."""
    for path in candidates:
        damage = None
        try:
            checkpoint = Checkpoint(path)
            checkpoint.verify(ranks.rank, ranks.size)
        except Damaged as error:
            damage = str(error)
        if (damage := next(filter(None, ranks.gather(damage)), None)) is None:
            return checkpoint
        if path != candidates[-1]:
            log.warning("%s Trying the one before.", damage)
    raise Damaged(
        f"{damage} There is no earlier one to try. Restore it, or start anew in another --work-dir."
    )


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A key that an earlier release lacked is no change, if it is at its default."""
    defaults = {each.name: to_json(each.default) for each in fields(Config) if is_dataclass(each.default)}
    defaults["train"] = {"hang_timeout": Train.hang_timeout}
    return config | {name: values | config[name] for name, values in defaults.items()}


def _changes(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _changes(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, f"{old!r} -> {new!r}"


def _refusals(plan: Plan, resumption: Resumption, changes: dict[str, str]) -> Iterator[str]:
    checkpoint = resumption.checkpoint
    yield from (f"{key}: {changes[key]}" for key in ("task.type", *FIXED_KEYS) if key in changes)
    if gone := [net for net in checkpoint.manifest.nets if net not in plan.task.nets]:
        yield f"the task no longer has {', '.join(gone)}"
    for net in plan.nets:
        if net.name in resumption.nets:
            yield from _net_refusals(net, plan, resumption, changes)
    if not plan.config.resume.allow_changed_data:
        yield from _data_refusals(
            json.loads((checkpoint.path / DATA_FILE).read_bytes()), plan.listing("train")
        )


def _net_refusals(net: NetPlan, plan: Plan, resumption: Resumption, changes: dict[str, str]) -> Iterator[str]:
    checkpoint = resumption.checkpoint
    if (saved := checkpoint.manifest.nets.get(net.name)) is None:
        yield f"the checkpoint has no {net.name}; resume.reset_nets=[{net.name}] starts it afresh"
        return
    settings = [key for key in changes if key.startswith(f"task.{net.argument}.")]
    yield from (f"{key}: {changes[key]}" for key in settings)
    old = {name: checkpoint.layouts[key].shape for name, key in checkpoint.keys(net.name, "weights").items()}
    new = {name: tuple(tensor.shape) for name, tensor in net.module.state_dict().items()}
    yield from _first([f"{net.name}.{name}: {change}" for name, change in _changes(old, new)], "tensors")
    optimizer = plan.config.optim.of(net.name).optimizer.type
    if resumption.with_optimizer and optimizer != saved.optimizer:
        yield f"{net.name}'s optimizer: {saved.optimizer} -> {optimizer} (needs resume.reset_optimizer=True)"


def _data_refusals(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    if old == new:
        return
    before, after = set(old["names"]), set(new["names"])
    reordered = before == after and old["names"] != new["names"]
    if (old["samples"], old["names"]) != (new["samples"], new["names"]):
        yield f"data.train: {old['samples']} -> {new['samples']} samples{', in another order' * reordered}"
    if old.get("micro_batches") != new.get("micro_batches"):
        yield f"data.train: micro-batches of {old.get('micro_batches')} -> {new.get('micro_batches')} samples"
    yield from _first([f"data.train: {name} was removed" for name in sorted(before - after)], "were removed")
    yield from _first([f"data.train: {name} was added" for name in sorted(after - before)], "were added")
    yield "(resume.allow_changed_data=True accepts other data, which then comes in another order)"


def _first(lines: list[str], what: str) -> list[str]:
    return lines[:LINES_SHOWN] + [f"and {len(lines) - LINES_SHOWN} more {what}"] * (len(lines) > LINES_SHOWN)
