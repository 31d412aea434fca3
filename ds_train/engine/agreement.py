"""Each rank finds its config, its data and the run folder for itself. They must be the same."""

import secrets
import time

from ds_train.checkpoint.folder import RunFolder
from ds_train.config.component import flattened, to_json
from ds_train.data.order import mix
from ds_train.engine.plan import Plan
from ds_train.engine.ranks import Ranks
from ds_train.errors import UserError, some

SHARING_TIMEOUT_SECONDS = 65  # NFS may remember for a minute that a folder did not exist.
OWN_BUSINESS = ("data.num_workers", "init_from", "custom_imports", "logging.profile", "train.time_limit")


def check_same_config(plan: Plan, ranks: Ranks) -> None:
    """Paths may differ, since code and data may be local."""
    settings = flattened(to_json(plan.config))
    first, *others = ranks.gather(
        {key: text for key, text in settings.items() if "/" not in text and not key.startswith(OWN_BUSINESS)}
    )
    for rank, own in enumerate(others, 1):
        if keys := [key for key in first if own.get(key, first[key]) != first[key]]:
            differences = some([f"{key} is {own[key]} and not {first[key]}" for key in keys])
            raise UserError(
                f"Rank {rank} has another config than rank 0: {differences}. Give all nodes the same."
            )


def check_shared(folder: RunFolder, ranks: Ranks) -> None:
    """Rank 0 leaves a file, which all must see: a checkpoint is the files of all ranks in one folder."""
    token = folder.root / f".job_{ranks.gather(secrets.token_hex(4))[0]}"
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


def check_same_data(plan: Plan, ranks: Ranks) -> None:
    """Each rank finds the data for itself, and a position must mean the same sample to all."""
    for split, dataset in plan.datasets.items():
        found = ranks.gather([len(dataset), mix(str(plan.listing(split)))])
        if other := next((rank for rank, each in enumerate(found) if each != found[0]), None):
            raise UserError(
                f"data.{split}: rank {other} finds other files than rank 0 ({found[other][0]:,} and "
                f"{found[0][0]:,} samples). Give all nodes the same data, and add none while a job starts."
            )
