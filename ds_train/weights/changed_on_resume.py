"""Decides whether a changed setting of the task asks for other first weights than the run has had.

A checkpoint's networks keep their weights. So a setting that names other ones cannot be honoured, and is
refused. One that names the same weights in another place is accepted.
"""

import functools
import logging
from collections.abc import Iterator
from typing import Annotated, Any

from ds_train.checkpoint.resume import Resumption
from ds_train.config.changes import Change
from ds_train.config.component import Component, build_task
from ds_train.config.schema import Config
from ds_train.config.validate import validate
from ds_train.config.workload import Workload
from ds_train.data.order import seeded, stable_hash
from ds_train.errors import first_few
from ds_train.registry import TASKS
from ds_train.storage.fingerprints import InitialWeights, are_alike, differing_tensors, fingerprint
from ds_train.storage.module_state import saved_tensors
from ds_train.weights.unstored import unstored_parts
from ds_train.weights.warm_start import load_initial_weights, load_pretrained

log = logging.getLogger(__name__)


def other_weights(workload: Workload, resumption: Resumption) -> Iterator[str]:
    """Yield a line for each restored network that would now start from other weights. Call it first."""
    changes, restored, origin = resumption.changes, resumption.nets, resumption.checkpoint.manifest.origin
    naming = [f"{key}: {change}" for key, change in changes.items() if _may_name_weights(key, change)]
    if not naming or (origin := origin or _rebuilt_origin(resumption.old_config)) is None:
        return
    way_out = "The run would keep its own; resume.reset_nets starts a network afresh"
    task = workload.task
    reseeded = functools.cache(lambda: _fingerprints_by_another_seed(workload.config))
    for net in restored:
        now = fingerprint(saved_tensors(task.nets[net]))
        changed = differing_tensors(origin.nets[net], now)
        # A random tensor changes with whatever is built before it, and no setting has named it.
        if changed.any() and (changed & ~differing_tensors(now, reseeded()[net])).any():
            yield f"{first_few(naming)} gives {net} other first weights. {way_out}"
    reloaded = {part.key for part in unstored_parts(task, restored)}
    for part in task.pretrained_parts():
        before = origin.parts.get(part.key)
        if part.key in reloaded or (before and before.path == str(part.path)):
            continue
        if not (before and are_alike(before.fingerprint, load_pretrained(part, set(), quiet=True))):
            yield f"{part.key}: {part.path} has other weights than the run began with. {way_out}"


def _fingerprints_by_another_seed(config: Config) -> dict[str, str]:
    with seeded(stable_hash(config.seed, "another task")):
        nets = build_task(config.task)[0].nets
    return {net: fingerprint(saved_tensors(module)) for net, module in nets.items()}


def _may_name_weights(key: str, change: Change) -> bool:
    """A number, such as a loss weight, names none. Neither does a part that is added or taken away."""
    if not key.startswith("task.") or key.endswith(".type"):
        return False
    values = [
        item for side in (change.old, change.new) for item in (side if isinstance(side, list) else [side])
    ]
    return any(isinstance(value, str | bool) for value in values)


def _rebuilt_origin(config: dict[str, Any]) -> InitialWeights | None:
    """A checkpoint need not hold fingerprints. Its config gives them, if its files are still there."""
    try:
        with seeded(stable_hash(config["seed"], "task")):
            return load_initial_weights(
                build_task(validate(Annotated[Component, TASKS], config["task"], "task"))[0], []
            )
    except Exception as error:  # The task's own code has not found a file, most likely one that has moved.
        log.info("The run's first weights cannot be compared with today's: %s", error)
        return None
