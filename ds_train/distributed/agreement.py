"""Each rank finds its config, its data and the run folder for itself. They must be the same."""

import secrets
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ds_train.config.changes import is_existing_path
from ds_train.config.component import to_json
from ds_train.config.workload import Workload
from ds_train.data.order import stable_hash
from ds_train.distributed.ranks import Ranks
from ds_train.errors import UserError, first_few
from ds_train.storage.fingerprints import are_alike, fingerprint, helper_fingerprints

SHARING_TIMEOUT_SECONDS = 65  # NFS may remember for a minute that a folder did not exist.
OWN_BUSINESS = ("data.num_workers", "custom_imports", "logging.profile", "train.time_limit")


def check_same_config(workload: Workload, ranks: Ranks) -> None:
    """Paths may differ, since code and data may be local."""
    settings = _leaves(to_json(workload.config))
    first, *others = ranks.gather(
        {
            key: [repr(value), is_existing_path(value) or str(value).startswith("/")]
            for key, value in settings
            if not key.startswith(OWN_BUSINESS)
        }
    )
    for rank, own in enumerate(others, 1):
        differences = []
        for key in first | own:
            (text, is_path), (first_text, first_is_path) = (
                side.get(key, ["absent", False]) for side in (own, first)
            )
            if text != first_text and not (is_path and first_is_path):
                differences.append(f"{key} is {text} and not {first_text}")
        if differences:
            raise UserError(
                f"Rank {rank} has another config than rank 0: {first_few(differences)}. Give all nodes the same."
            )


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list) and value:
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{key}.{name}".lstrip("."))
    else:
        yield key, value


def check_same_fixed_weights(workload: Workload, ranks: Ranks, restored: Collection[str]) -> None:
    """Each rank loads its helpers and frozen weights for itself, perhaps from a file of its own node."""
    fixed = helper_fingerprints(workload.task) | {
        net: fingerprint(
            {name: weight for name, weight in module.named_parameters() if not weight.requires_grad}
        )
        for net, module in workload.task.nets.items()
        if net not in restored
    }
    first, *others = ranks.gather(fixed)
    for rank, own in enumerate(others, 1):
        if names := [name for name in first if not are_alike(first[name], own[name])]:
            raise UserError(
                f"Rank {rank} has other frozen weights than rank 0 in {first_few(names)}. Give all nodes the same "
                "files, and draw random weights from torch's global generator."
            )


def check_shared_folder(folder: Path, ranks: Ranks) -> None:
    """Rank 0 leaves a file, which all must see: a checkpoint is the files of all ranks in one folder."""
    token = folder / f".job_{ranks.gather(secrets.token_hex(4))[0]}"
    if ranks.is_first:
        token.touch()
    ranks.barrier()
    deadline = time.monotonic() + SHARING_TIMEOUT_SECONDS
    while not token.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
    blind = [str(rank) for rank, sees in enumerate(ranks.numbers(token.exists())) if not sees]
    if ranks.is_first:
        token.unlink()
    if blind:
        raise UserError(
            f"Rank {', '.join(blind)} cannot see rank 0's files in work_dir. Put it on a file system that "
            "all nodes share, such as a folder that one of them exports over NFS. Code and data may be local."
        )


def check_same_data(workload: Workload, ranks: Ranks) -> None:
    """Each rank finds the data for itself, and a position must mean the same sample to all."""
    for split, dataset in workload.datasets.items():
        found = ranks.gather([len(dataset), stable_hash(str(workload.listing(split)))])
        if other := next((rank for rank, each in enumerate(found) if each != found[0]), None):
            raise UserError(
                f"data.{split}: rank {other} finds other files than rank 0 ({found[other][0]:,} and "
                f"{found[0][0]:,} samples). Give all nodes the same data, and add none while a job starts."
            )
