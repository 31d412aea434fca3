"""Checks that all ranks have the same config, data, frozen weights and run folder.

Each rank finds these for itself, perhaps on its own node's disk. The checks communicate, so all ranks must
call each of them.
"""

import secrets
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ds_train.config.changes import is_existing_path
from ds_train.config.component import to_json
from ds_train.config.workload import Workload
from ds_train.data.order import stable_hash
from ds_train.deferred.tensor import is_pending
from ds_train.distributed.ranks import Ranks
from ds_train.errors import UserError, first_few
from ds_train.storage.fingerprints import fingerprint, fingerprints_match, helper_fingerprints

SHARING_TIMEOUT_SECONDS = 65  # NFS may remember for a minute that a folder did not exist.
KEYS_THAT_MAY_DIFFER = ("data.num_workers", "custom_imports", "logging.profile", "train.time_limit")


def check_same_config(workload: Workload, ranks: Ranks) -> None:
    """Raise `UserError` if a rank's config differs from rank 0's.

    Paths may differ, since code and data may be local to a node.
    """
    # For each key: its value as text, and whether that is a path.
    settings = {
        key: [repr(value), is_existing_path(value) or str(value).startswith("/")]
        for key, value in _leaves(to_json(workload.config))
        if not key.startswith(KEYS_THAT_MAY_DIFFER)
    }
    first, *others = ranks.gather(settings)
    for rank, other in enumerate(others, 1):
        differences = []
        for key in first | other:
            text, is_path = other.get(key, ["absent", False])
            first_text, first_is_path = first.get(key, ["absent", False])
            if text != first_text and not (is_path and first_is_path):
                differences.append(f"{key} is {text} and not {first_text}")
        if differences:
            raise UserError(
                f"Rank {rank} has another config than rank 0: {first_few(differences)}. "
                "Give all nodes the same config."
            )


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each setting in nested dicts and lists."""
    if isinstance(value, dict | list) and value:
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{key}.{name}".lstrip("."))
    else:
        yield key, value


def check_same_fixed_weights(workload: Workload, ranks: Ranks, restored: Collection[str]) -> None:
    """Raise `UserError` if a rank's helpers or frozen weights differ from rank 0's.

    Each rank loads them for itself, perhaps from a file on its own node. `restored` names the networks that
    come from a checkpoint, which need no check.
    """
    fingerprints = helper_fingerprints(workload.task)
    for net, module in workload.task.nets.items():
        if net not in restored:
            # Rank 0 sends the others its trained weights, unless they are deferred.
            fingerprints[net] = fingerprint(
                {
                    name: weight
                    for name, weight in module.named_parameters()
                    if not weight.requires_grad or is_pending(weight)
                }
            )
    first, *others = ranks.gather(fingerprints)
    for rank, other in enumerate(others, 1):
        if names := [name for name in first if not fingerprints_match(first[name], other[name])]:
            raise UserError(
                f"Rank {rank} has other frozen weights than rank 0 in {first_few(names)}. Give all nodes "
                "the same files, and draw random weights from torch's global generator."
            )


def check_shared_folder(folder: Path, ranks: Ranks) -> None:
    """Raise `UserError` unless every rank can see a file that rank 0 writes to `folder`.

    The folder must be shared because a checkpoint consists of files from all ranks.
    """
    token = folder / f".job_{ranks.gather(secrets.token_hex(4))[0]}"
    if ranks.is_first:
        token.touch()
    ranks.barrier()
    deadline = time.monotonic() + SHARING_TIMEOUT_SECONDS
    while not token.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
    blind_ranks = [str(rank) for rank, sees in enumerate(ranks.gather_ints(token.exists())) if not sees]
    if ranks.is_first:
        token.unlink()
    if blind_ranks:
        raise UserError(
            f"Rank {', '.join(blind_ranks)} cannot see rank 0's files in work_dir. Put it on a file system "
            "that all nodes share, such as a folder that one exports over NFS. Code and data may be local."
        )


def check_same_data(workload: Workload, ranks: Ranks) -> None:
    """Raise `UserError` if the ranks found different data: an index must mean the same sample to all."""
    for split, dataset in workload.datasets.items():
        listings = ranks.gather([len(dataset), stable_hash(str(workload.dataset_summary(split)))])
        if other := next((rank for rank, listing in enumerate(listings) if listing != listings[0]), None):
            raise UserError(
                f"data.{split}: rank {other} finds other files than rank 0 ({listings[other][0]:,} and "
                f"{listings[0][0]:,} samples). Give all nodes the same data, and add none while a job starts."
            )
