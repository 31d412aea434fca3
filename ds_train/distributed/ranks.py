"""Tells a process which rank it is, connects it to the others, and exchanges small values with them."""

import json
import math
import os
import re
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ds_train.distributed.exchange import HostExchange
from ds_train.distributed.failure import end_together
from ds_train.distributed.lifeline import lifelines
from ds_train.distributed.watchdog import exit_if_stuck, heartbeat, watching
from ds_train.errors import UserError

BACKENDS = {"cuda": "nccl", "cpu": "gloo"}
NEVER_SECONDS = 7 * 24 * 3600
"""The timeout that torch gets in place of none: a week."""
MAX_MESSAGE_BYTES = 4096
"""A value that is longer as JSON travels through the process group, which is faster for much data."""

_exchange: HostExchange | None = None


@dataclass(frozen=True)
class Ranks:
    """This process's place among the processes, or ranks, of a job.

    `barrier`, `gather_ints`, `mean` and `gather` are collectives: all ranks must call them in the same order,
    or the job hangs. With a single rank they need no process group. Short values never wait for the GPU (see
    exchange.py), so these may be called in the middle of a step.
    """

    rank: int = 0
    size: int = 1
    """The number of ranks in the job, also called the world size."""
    local_rank: int = 0
    """This process's number among the ranks on its node."""
    local_size: int = 1
    """The number of ranks on this node."""

    @classmethod
    def from_environment(cls) -> "Ranks":
        """Read the variables that deepspeed, torchrun or srun set. Without a launcher there is one rank."""
        if "RANK" not in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ:
            _set_variables_from_slurm()
        size = int(os.environ.get("WORLD_SIZE", 1))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
        return cls(int(os.environ.get("RANK", 0)), size, int(os.environ.get("LOCAL_RANK", 0)), local_size)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        """This rank's GPU, or the CPU if there is none or DS_ACCELERATOR asks for it."""
        if os.environ.get("DS_ACCELERATOR") == "cpu" or not (gpus := torch.cuda.device_count()):
            return torch.device("cpu")
        if "SLURM_STEP_ID" in os.environ:  # SLURM may show each task only its own GPU.
            return torch.device("cuda", self.local_rank % gpus)
        if self.local_size > gpus:
            raise UserError(f"This node has {self.local_size} ranks for {gpus} GPUs. Start one rank per GPU.")
        return torch.device("cuda", self.local_rank)

    @contextmanager
    def process_group(self, hang_timeout: float | None = None) -> Iterator[None]:
        """Create the process group for this block, in which an error or a hang on one rank ends them all."""
        device = self.device
        os.environ["LOCAL_RANK"] = str(device.index if device.type == "cuda" else self.local_rank)
        if self.size == 1 or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # The host's own name need not resolve.
        store = dist.HashStore() if self.size == 1 else next(dist.rendezvous("env://"))[0]
        # The watchdog should time out first, since its report says more than torch's.
        timeout = timedelta(seconds=min(hang_timeout or math.inf, NEVER_SECONDS) + 120)
        store.set_timeout(timeout)
        with exit_if_stuck(hang_timeout):
            dist.init_process_group(
                BACKENDS[device.type],
                store=store,
                rank=self.rank,
                world_size=self.size,
                timeout=timeout,
                device_id=device if BACKENDS[device.type] == "nccl" else None,
            )
        global _exchange
        _exchange = HostExchange(store, self.rank, self.size)
        with (
            end_together(store, self.rank, self.size),
            lifelines(store, self.rank, self.size),
            watching(store, self.rank, self.size, hang_timeout),
        ):
            yield
            self.barrier()
        dist.barrier()  # Rank 0 hosts the store, so it must wait until no rank is using it.
        dist.destroy_process_group()

    def barrier(self) -> None:
        """Wait until the hosts of all ranks have come here."""
        self.gather(None)

    def gather_ints(self, number: int) -> list[int]:
        """Exchange one integer, and return those of all ranks in rank order."""
        return self.gather(int(number))

    def mean(self, values: Sequence[float]) -> float:
        """Return the mean of equally many values from every rank."""
        return statistics.fmean(self.gather(statistics.fmean(values)))

    def gather(self, value: Any) -> list[Any]:
        """Exchange one value, and return those of all ranks in rank order.

        Values travel as JSON, because torch's own gather would pickle them. So tensors and tuples come back
        as lists, and the keys of a dict as strings.
        """
        text = json.dumps(value, default=lambda array: array.tolist())
        heartbeat()
        if self.size == 1:
            return [json.loads(text)]
        assert _exchange is not None, "the ranks have not connected"
        # In place of a long text, a rank announces its length.
        messages = _exchange.all_gather(text if len(text) <= MAX_MESSAGE_BYTES else f"#{len(text)}")
        if lengths := [int(message[1:]) for message in messages if message.startswith("#")]:
            messages = self._gather_on_device(text.ljust(max(lengths)))
        return [json.loads(message) for message in messages]

    def _gather_on_device(self, text: str) -> list[str]:
        """All-gather ASCII texts of equal length through the process group."""
        row = torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8).to(self.device)
        rows = row.new_empty(self.size, len(row))
        dist.all_gather(list(rows), row)
        return [row.tobytes().decode() for row in rows.cpu().numpy()]


def _set_variables_from_slurm() -> None:
    """Derive torch.distributed's environment variables from SLURM's, since srun does not set them."""
    slurm = os.environ
    # Of "gpu[03-05,9],other", the first host is "gpu03".
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", slurm["SLURM_STEP_NODELIST"]).split(",")[0]
    defaults = {
        "RANK": slurm["SLURM_PROCID"],
        "WORLD_SIZE": slurm["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": slurm["SLURM_LOCALID"],
        # Of "8(x2),4", the first node's count is "8".
        "LOCAL_WORLD_SIZE": re.split(r"\D", slurm.get("SLURM_STEP_TASKS_PER_NODE", "1"))[0],
        "MASTER_ADDR": first_host,
        "MASTER_PORT": str(20000 + int(slurm["SLURM_JOB_ID"]) % 10000),  # It varies with the job.
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
