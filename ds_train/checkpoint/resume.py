"""Chooses the checkpoint that a job goes on from, and decides whether the config may go on from it."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_train.checkpoint.folder import RunFolder
from ds_train.checkpoint.manifest import DATA_FILE, Damaged
from ds_train.checkpoint.read import Checkpoint
from ds_train.config.changes import Change, changes_between, is_existing_path, with_new_defaults
from ds_train.config.component import to_json
from ds_train.config.schema import Resume
from ds_train.config.workload import Workload
from ds_train.data.sampled_digest import sampled_digest_of
from ds_train.distributed.ranks import Ranks
from ds_train.errors import UserError, first_few
from ds_train.storage.module_state import EXTRA_STATE, as_stored, saved_tensors
from ds_train.task import Task

log = logging.getLogger(__name__)

LINES_SHOWN = 8
FIXED_KEYS = ("seed", "data.batch_size")
"""The position in the sample order follows from these and the step."""


@dataclass(frozen=True)
class Resumption:
    checkpoint: Checkpoint
    nets: list[str]
    """The networks that are restored. The others start afresh."""
    with_optimizer: bool
    old_config: dict[str, Any]
    """The checkpoint's config, with today's defaults for the keys that it lacks."""
    changes: dict[str, Change]
    """How the config has changed since the checkpoint, by dotted key."""

    def refuse(self, causes: list[str]) -> None:
        """Raise `UserError` with these reasons not to resume, if there are any."""
        if causes:
            raise UserError(
                "\n  ".join([f"This config cannot go on from {self.checkpoint.path}:", *causes])
                + "\nUndo the change, or start a new run in another --work-dir, with init_from set to this "
                "one."
            )

    def announce(self, workload: Workload) -> None:
        """Log the checkpoint, the changes to the config, and what starts afresh."""
        log.info("Resuming from %s", self.checkpoint.path)
        for key, change in self.changes.items():
            log.info("  changed %s: %s", key, change)
        if self.nets and any(key.startswith("task.") for key in self.changes):
            log.info("  the weights of %s are the checkpoint's", first_few(self.nets))
        for name in [net for net in workload.task.nets if net not in self.nets]:
            log.info("  %s starts afresh", name)
        if "init_from" in self.changes and workload.config.init_from and self.nets:
            log.warning(
                "init_from is ignored for %s, which the checkpoint holds. Use another --work-dir for it.",
                first_few(self.nets),
            )
        if not self.with_optimizer:
            log.info("  the optimizers start afresh")


def find_resumption(
    workload: Workload, folder: RunFolder, chosen: list[Path] | None, ranks: Ranks
) -> Resumption | None:
    """Open the newest undamaged one of the `chosen` checkpoints or, without any, of the run's own."""
    names = ranks.gather([path.name for path in folder.checkpoints.newest_first()])[0]
    own = [folder.checkpoints.root / name for name in names]
    if not (candidates := chosen or own):
        return None
    own_folders = folder.checkpoints.root.resolve(), folder.best.root.resolve()
    if own and candidates[0].resolve().parent not in own_folders:
        raise UserError(
            f"--resume names another run's checkpoint, but {folder.root} has checkpoints of its own. Leave "
            "--resume out to go on from those, or choose another --work-dir."
        )
    checkpoint, config = _newest_whole(candidates, ranks), workload.config
    old = with_new_defaults(checkpoint.manifest.config, config)
    # The same command runs again after each preemption, so a reset must not be applied a second time.
    wanted, done = config.resume, Resume() if chosen else Resume(**old["resume"])
    nets = [net for net in workload.task.nets if net not in wanted.reset_nets or net in done.reset_nets]
    with_optimizer = not wanted.reset_optimizer or done.reset_optimizer
    resumption = Resumption(
        checkpoint, nets, with_optimizer, old, dict(changes_between(old, to_json(config)))
    )
    resumption.refuse(list(_refusals(workload, resumption)))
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


def _refusals(workload: Workload, resumption: Resumption) -> Iterator[str]:
    checkpoint, changes = resumption.checkpoint, resumption.changes
    yield from (f"{key}: {changes[key]}" for key in ("task.type", *FIXED_KEYS) if key in changes)
    if gone := [net for net in checkpoint.manifest.nets if net not in workload.task.nets]:
        yield f"the task no longer has {', '.join(gone)}"
    for net in resumption.nets:
        yield from _net_refusals(net, workload, resumption)
    if not workload.config.resume.allow_changed_data:
        yield from _data_refusals(
            json.loads((checkpoint.path / DATA_FILE).read_bytes()), workload.listing("train")
        )


def _net_refusals(net: str, workload: Workload, resumption: Resumption) -> Iterator[str]:
    checkpoint = resumption.checkpoint
    if (saved := checkpoint.manifest.nets.get(net)) is None:
        yield f"the checkpoint has no {net}; resume.reset_nets=[{net}] starts it afresh"
        return
    for key, change in resumption.changes.items():
        if key.startswith(f"task.{workload.net_arguments.get(net)}.") and not _is_a_move(
            workload.task, change
        ):
            yield f"{key}: {change} (resume.reset_nets=[{net}] starts that network afresh)"
    keys = checkpoint.keys(net, "weights")
    old = {
        name: checkpoint.layouts[key].shape for name, key in keys.items() if not name.endswith(EXTRA_STATE)
    }
    new = {
        name: tuple(as_stored(tensor).shape)
        for name, tensor in saved_tensors(workload.task.nets[net]).items()
    }
    yield from _first([f"{net}.{name}: {change}" for name, change in changes_between(old, new)], "tensors")
    optimizer = workload.config.optim.of(net).optimizer.type
    if resumption.with_optimizer and optimizer != saved.optimizer:
        yield f"{net}'s optimizer: {saved.optimizer} -> {optimizer} (needs resume.reset_optimizer=True)"


def _is_a_move(task: Task, change: Change) -> bool:
    """Whether a setting went from one place of a file to another. `other_weights` compares what they hold."""
    if not isinstance(change.old, str):
        return False
    if any(str(part.path) == change.new for part in task.pretrained_parts()):
        return True
    if is_existing_path(change.new) and is_existing_path(change.old):  # It may hold settings, and no weights.
        return len({sampled_digest_of([Path(path).expanduser()]) for path in (change.old, change.new)}) == 1
    return is_existing_path(change.new)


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
