"""Decides whether a changed setting of the task asks for other first weights than the run has had.

A checkpoint's networks keep their weights. So a setting that names other ones cannot be honoured, and is
refused. One that names the same weights in another place is accepted.
"""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any

from ds_train.checkpoint.module_state import saved_tensors
from ds_train.checkpoint.origin import Origin, are_alike, fingerprint
from ds_train.checkpoint.restart import unstored_parts
from ds_train.checkpoint.warm_start import load_pretrained, start_weights
from ds_train.config.changes import Change, is_existing_path
from ds_train.config.component import Component, build_task
from ds_train.config.validate import validate
from ds_train.data.order import mix, seeded
from ds_train.errors import some
from ds_train.registry import TASKS
from ds_train.task import Task

log = logging.getLogger(__name__)


def is_a_move(task: Task, change: Change) -> bool:
    """Whether a setting went from one place of a file to another. `other_weights` compares what they hold."""
    is_place = is_existing_path(change.new) or any(
        str(part.path) == change.new for part in task.pretrained_parts()
    )
    return isinstance(change.old, str) and is_place


def other_weights(
    task: Task,
    restored: Collection[str],
    changes: Mapping[str, Change],
    origin: Origin | None,
    old: dict[str, Any],
) -> Iterator[str]:
    """Yield a line for each restored network that would now start from other weights. Call it first."""
    naming = [f"{key}: {change}" for key, change in changes.items() if _may_name_weights(key, change)]
    if not naming or (origin := origin or _rebuilt_origin(old)) is None:
        return
    way_out = "The run would keep its own; resume.reset_nets starts a network afresh"
    for net in restored:
        if not are_alike(origin.nets[net], fingerprint(saved_tensors(task.nets[net]))):
            yield f"{some(naming)} gives {net} other first weights. {way_out}"
    reloaded = {part.key for part in unstored_parts(task, restored)}
    for part in task.pretrained_parts():
        before = origin.parts.get(part.key)
        if part.key in reloaded or (before and before.path == str(part.path)):
            continue
        if not (before and are_alike(before.fingerprint, load_pretrained(part, set(), quiet=True))):
            yield f"{part.key}: {part.path} has other weights than the run began with. {way_out}"


def _may_name_weights(key: str, change: Change) -> bool:
    """A number, such as a loss weight, names none. Neither does a part that is added or taken away."""
    if not key.startswith("task.") or key.endswith(".type"):
        return False
    values = [
        item for side in (change.old, change.new) for item in (side if isinstance(side, list) else [side])
    ]
    return any(isinstance(value, str | bool) for value in values)


def _rebuilt_origin(config: dict[str, Any]) -> Origin | None:
    """A checkpoint need not hold fingerprints. Its config gives them, if its files are still there."""
    try:
        with seeded(mix(config["seed"], "task")):
            return start_weights(
                build_task(validate(Annotated[Component, TASKS], config["task"], "task"))[0], []
            )
    except Exception as error:  # The task's own code has not found a file, most likely one that has moved.
        log.info("The run's first weights cannot be compared with today's: %s", error)
        return None
