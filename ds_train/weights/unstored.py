"""Gives a resumed task the weights that its checkpoint lacks: those of its helpers and reset networks."""

import logging
from collections.abc import Collection, Sequence

from torch import Tensor

from ds_train.checkpoint.resume import Resumption
from ds_train.config.schema import InitFrom
from ds_train.config.workload import Workload
from ds_train.storage.fingerprints import (
    InitialWeights,
    PartFingerprint,
    are_alike,
    fingerprint,
    helper_fingerprints,
)
from ds_train.storage.module_state import saved_tensors
from ds_train.task import Pretrained, Task
from ds_train.weights.warm_start import load_initial_weights, load_pretrained, warm_start

log = logging.getLogger(__name__)


def load_unstored_weights(workload: Workload, resumption: Resumption) -> InitialWeights | None:
    """Fill the helpers and the networks that start afresh. Return the origin that later checkpoints keep."""
    task, origin = workload.task, resumption.checkpoint.manifest.origin
    reset = {
        net: fingerprint(saved_tensors(task.nets[net])) for net in task.nets if net not in resumption.nets
    }
    parts = reload_initial_weights(task, workload.config.init_from, resumption.nets, origin)
    if origin is None:
        return None
    is_explained = any(key.startswith(("task.", "init_from")) for key in resumption.changes)
    for helper in changed_helpers(task, origin):
        if not is_explained and helper not in workload.config.resume.reset_nets:
            cause = (
                f"the helper {helper} has other weights than before, though the task's settings are the same"
            )
            resumption.refuse([f"{cause} (resume.reset_nets=[{helper}] accepts them)"])
        log.info("  the helper %s has other weights from here on", helper)
    return InitialWeights(
        nets=origin.nets | reset, parts=origin.parts | parts, helpers=helper_fingerprints(task)
    )


def unstored_parts(task: Task, stored_nets: Collection[str]) -> list[Pretrained]:
    """Return the pretrained parts that have a tensor outside these networks."""
    stored = {tensor for net in stored_nets for tensor in saved_tensors(task.nets[net]).values()}
    return [
        part for part in task.pretrained_parts() if not stored >= set(saved_tensors(part.module).values())
    ]


def reload_initial_weights(
    task: Task, sources: Sequence[InitFrom], stored_nets: Collection[str], origin: InitialWeights | None
) -> dict[str, PartFingerprint]:
    """Fill them as a new run would, and return the parts that this took. Restore the others afterwards."""
    filled: set[Tensor] = set()
    parts = {
        part.key: PartFingerprint(path=str(part.path), fingerprint=load_pretrained(part, filled))
        for part in unstored_parts(task, stored_nets)
    }
    reset = [net for net in task.nets if net not in stored_nets]
    if finishes_weights(task) and (reset or may_lack_finishing(task, origin)):
        load_initial_weights(task, sources)  # The task may make them from the first weights of any network.
    elif reset:
        warm_start(task.nets, sources, filled, only=reset)
    return parts


def may_lack_finishing(task: Task, origin: InitialWeights | None) -> bool:
    return bool(changed_helpers(task, origin) if origin else task.helpers)


def finishes_weights(task: Task) -> bool:
    return type(task).finish_initial_weights is not Task.finish_initial_weights


def changed_helpers(task: Task, origin: InitialWeights) -> list[str]:
    """Return the helpers that the run has had, but with other weights."""
    return [
        name
        for name, now in helper_fingerprints(task).items()
        if name in origin.helpers and not are_alike(origin.helpers[name], now)
    ]
