"""Chooses the checkpoint that a job goes on from, and decides whether the config may go on from it."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_train.checkpoint.folder import RunFolder
from ds_train.checkpoint.manifest import Damaged
from ds_train.checkpoint.module_state import EXTRA_STATE, as_stored, saved_tensors
from ds_train.checkpoint.origin import Origin, fingerprint
from ds_train.checkpoint.read import Checkpoint
from ds_train.checkpoint.restart import changed_helpers, restart_weights
from ds_train.checkpoint.sources import checkpoint_candidates
from ds_train.checkpoint.warm_start import helper_fingerprints
from ds_train.config.changes import Change, changes_between, with_new_defaults
from ds_train.config.component import to_json
from ds_train.config.schema import Resume
from ds_train.engine.plan import DATA_FILE, NetPlan, Plan
from ds_train.engine.ranks import Ranks
from ds_train.engine.sources_on_resume import is_a_move, other_weights
from ds_train.errors import UserError, some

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
    changes: dict[str, Change]
    """Of the config since that checkpoint, by dotted key."""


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
    old, new = with_new_defaults(checkpoint.manifest.config, plan.config), to_json(plan.config)
    # The same command runs again after each preemption, so a reset that the checkpoint has seen is spent.
    options, spent = plan.config.resume, Resume(**old["resume"]) if chosen is None else Resume()
    nets = [net for net in plan.task.nets if net not in options.reset_nets or net in spent.reset_nets]
    with_optimizer = not options.reset_optimizer or spent.reset_optimizer
    resumption = Resumption(checkpoint, nets, with_optimizer, dict(changes_between(old, new)))
    # Only networks that fit the checkpoint can be compared with the run's first weights.
    origin, changes = checkpoint.manifest.origin, resumption.changes
    _refuse(
        checkpoint,
        list(_refusals(plan, resumption)) or list(other_weights(plan, nets, changes, origin, old)),
    )
    log.info("Resuming from %s", checkpoint.path)
    for key, change in changes.items():
        log.info("  changed %s: %s", key, change)
    if nets and any(key.startswith("task.") for key in changes):
        log.info("  the weights of %s are the checkpoint's", some(nets))
    for name in [net.name for net in plan.nets if net.name not in nets]:
        log.info("  %s starts afresh", name)
    if "init_from" in changes and plan.config.init_from and nets:
        log.warning(
            "init_from is ignored for %s, which the checkpoint holds. Use another --work-dir for it.",
            some(nets),
        )
    if not resumption.with_optimizer:
        log.info("  the optimizers start afresh")
    return resumption


def load_unstored_weights(plan: Plan, resumption: Resumption) -> Origin | None:
    """Fill the helpers and the networks that start afresh. Return the origin that later checkpoints keep."""
    task, origin = plan.task, resumption.checkpoint.manifest.origin
    reset = {
        net: fingerprint(saved_tensors(task.nets[net])) for net in task.nets if net not in resumption.nets
    }
    parts = restart_weights(task, plan.config.init_from, resumption.nets, origin)
    if origin is None:
        return None
    is_explained = any(key.startswith(("task.", "init_from")) for key in resumption.changes)
    for helper in changed_helpers(task, origin):
        if not is_explained and helper not in plan.config.resume.reset_nets:
            cause = (
                f"the helper {helper} has other weights than before, though the task's settings are the same"
            )
            _refuse(resumption.checkpoint, [f"{cause} (resume.reset_nets=[{helper}] accepts them)"])
        log.info("  the helper %s has other weights from here on", helper)
    return Origin(nets=origin.nets | reset, parts=origin.parts | parts, helpers=helper_fingerprints(task))


def _refuse(checkpoint: Checkpoint, causes: list[str]) -> None:
    if causes:
        raise UserError(
            "\n  ".join([f"This config cannot go on from {checkpoint.path}:", *causes])
            + "\nUndo the change, or start a new run in another --work-dir, with init_from set to this one."
        )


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


def _refusals(plan: Plan, resumption: Resumption) -> Iterator[str]:
    checkpoint, changes = resumption.checkpoint, resumption.changes
    yield from (f"{key}: {changes[key]}" for key in ("task.type", *FIXED_KEYS) if key in changes)
    if gone := [net for net in checkpoint.manifest.nets if net not in plan.task.nets]:
        yield f"the task no longer has {', '.join(gone)}"
    for net in plan.nets:
        if net.name in resumption.nets:
            yield from _net_refusals(net, plan, resumption)
    if not plan.config.resume.allow_changed_data:
        yield from _data_refusals(
            json.loads((checkpoint.path / DATA_FILE).read_bytes()), plan.listing("train")
        )


def _net_refusals(net: NetPlan, plan: Plan, resumption: Resumption) -> Iterator[str]:
    checkpoint = resumption.checkpoint
    if (saved := checkpoint.manifest.nets.get(net.name)) is None:
        yield f"the checkpoint has no {net.name}; resume.reset_nets=[{net.name}] starts it afresh"
        return
    for key, change in resumption.changes.items():
        if key.startswith(f"task.{net.argument}.") and not is_a_move(plan.task, change):
            yield f"{key}: {change} (resume.reset_nets=[{net.name}] starts that network afresh)"
    keys = checkpoint.keys(net.name, "weights")
    old = {
        name: checkpoint.layouts[key].shape for name, key in keys.items() if not name.endswith(EXTRA_STATE)
    }
    new = {name: tuple(as_stored(tensor).shape) for name, tensor in saved_tensors(net.module).items()}
    yield from _first(
        [f"{net.name}.{name}: {change}" for name, change in changes_between(old, new)], "tensors"
    )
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
