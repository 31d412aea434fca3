"""Compares which cores and GPUs the ranks of a node were given, since no launcher says what they share.

All ranks must call each of these functions. They need the ranks to be connected, but no process group.
"""

import logging
import os
import socket
from collections import Counter
from fractions import Fraction
from pathlib import Path

import torch

from ds_train.distributed.ranks import BACKENDS, Ranks
from ds_train.errors import UserError

log = logging.getLogger(__name__)

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def share_of_cores(ranks: Ranks) -> int:
    """Return how many cores are this rank's. A core that several ranks may use is divided between them."""
    cores, node = os.sched_getaffinity(0), _node()
    everyone = ranks.gather([node, f"{sum(1 << core for core in cores):x}"])
    masks = [int(mask, 16) for other, mask in everyone if other == node]
    return int(sum(Fraction(1, sum(mask >> core & 1 for mask in masks)) for core in cores))


def check_gpus(ranks: Ranks) -> None:
    """Raise `UserError` if two ranks have one GPU, and warn if a GPU that SLURM has assigned has no rank."""
    device = ranks.device
    needs_own_gpu = BACKENDS[device.type] == "nccl" and ranks.size > 1
    gpu = str(torch.cuda.get_device_properties(device).uuid) if needs_own_gpu else None
    everyone = ranks.gather([_node(), socket.gethostname(), gpu, _assigned_gpus(device)])
    ranks_on = Counter(node for node, *_ in everyone)
    owners: dict[tuple[str, str], int] = {}
    for rank, (node, host, gpu, _) in enumerate(everyone):
        if gpu and (owner := owners.setdefault((node, gpu), rank)) != rank:
            raise UserError(
                f"Ranks {owner} and {rank} have the same GPU on {host} ({gpu}), which NCCL cannot work with. "
                f"That node has {ranks_on[node]} ranks. Start one rank per GPU: under SLURM, give "
                "--ntasks-per-node and --gpus-per-node the same number."
            )
    for node, host, _, gpus in everyone:
        if gpus > ranks_on[node]:
            log.warning(
                "SLURM has assigned %d GPUs on %s, and the job uses only %d, since each rank takes one. "
                "To use them all, give --ntasks-per-node=%d, or submit scripts/slurm.sh without a number "
                "of tasks.",
                *(gpus, host, ranks_on[node], gpus),
            )
            return


def _assigned_gpus(device: torch.device) -> int:
    """Return how many GPUs SLURM has given the job on this node, which is 0 outside SLURM."""
    visible = torch.cuda.device_count() if device.type == "cuda" and "SLURM_JOB_ID" in os.environ else 0
    return max(visible, int(os.getenv("SLURM_GPUS_ON_NODE", 0)))


def _node() -> str:
    """Identify this machine. Its name will not do, since containers and cloned machines get any."""
    return BOOT_ID.read_text().strip() if BOOT_ID.exists() else socket.gethostname()
