"""The processes of a job: who is who, how they meet, and the little that they tell each other."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ds_train.distributed.failure import end_together
from ds_train.distributed.watchdog import exit_if_stuck, heartbeat, watching
from ds_train.errors import UserError

BACKENDS = {"cuda": "nccl", "cpu": "gloo"}
NEVER_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> "Ranks":
        """As deepspeed, torchrun or srun describe this process. Without a launcher it is alone."""
        if "RANK" not in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ:
            _translate_slurm()
        size = int(os.environ.get("WORLD_SIZE", 1))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
        return cls(int(os.environ.get("RANK", 0)), size, int(os.environ.get("LOCAL_RANK", 0)), local_size)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        if os.environ.get("DS_ACCELERATOR") == "cpu" or not (gpus := torch.cuda.device_count()):
            return torch.device("cpu")
        if "SLURM_STEP_ID" in os.environ:  # SLURM may show each task only its own GPU.
            return torch.device("cuda", self.local_rank % gpus)
        if self.local_size > gpus:
            raise UserError(f"This node has {self.local_size} ranks for {gpus} GPUs. Start one rank per GPU.")
        return torch.device("cuda", self.local_rank)

    @contextmanager
    def joined(self, hang_timeout: float | None = None) -> Iterator[None]:
        """Inside, the process group exists, and an error or a hang on one rank ends all of them."""
        device = self.device
        os.environ["LOCAL_RANK"] = str(device.index if device.type == "cuda" else self.local_rank)
        if self.size == 1 or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # The host's own name need not resolve.
        store = dist.HashStore() if self.size == 1 else next(dist.rendezvous("env://"))[0]
        with exit_if_stuck(hang_timeout):
            dist.init_process_group(
                BACKENDS[device.type],
                store=store,
                rank=self.rank,
                world_size=self.size,
                # Later than ours, which tells more.
                timeout=timedelta(seconds=min(hang_timeout or math.inf, NEVER_SECONDS) + 120),
                device_id=device if BACKENDS[device.type] == "nccl" else None,
            )
        with end_together(store, self.rank, self.size), watching(store, self.rank, self.size, hang_timeout):
            yield
            self.barrier()
        self.barrier()  # Rank 0 holds the store, and must outlast those who watch it.
        dist.destroy_process_group()

    def barrier(self) -> None:
        self.numbers(0)

    def numbers(self, number: int) -> list[int]:
        """Every rank's number."""
        heartbeat()
        if self.size == 1:
            return [number]
        return self._stack(torch.tensor([int(number)], device=self.device)).flatten().tolist()

    def mean(self, values: torch.Tensor | list[float]) -> float:
        """Return the mean of equally many values from every rank."""
        values = torch.as_tensor(values, dtype=torch.float64)
        return (values if self.size == 1 else self._stack(values.to(self.device))).mean().item()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, sent as JSON where torch's own gather would pickle. Tensors become lists."""
        data = json.dumps(value, default=lambda array: array.tolist()).encode()
        heartbeat()
        if self.size == 1:
            return [json.loads(data)]
        padded = bytearray(data.ljust(max(self.numbers(len(data)))))
        rows = self._stack(torch.frombuffer(padded, dtype=torch.uint8).to(self.device))
        return [json.loads(row.tobytes()) for row in rows.cpu().numpy()]

    def _stack(self, tensor: torch.Tensor) -> torch.Tensor:
        rows = tensor.new_empty(self.size, len(tensor))
        dist.all_gather(list(rows), tensor)
        return rows


def _translate_slurm() -> None:
    """srun starts the processes, but leaves it to them to find each other."""
    slurm = os.environ
    # Of "gpu[03-05,9],other", the first host is "gpu03".
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", slurm["SLURM_STEP_NODELIST"]).split(",")[0]
    defaults = {
        "RANK": slurm["SLURM_PROCID"],
        "WORLD_SIZE": slurm["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": slurm["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": re.split(r"\D", slurm.get("SLURM_STEP_TASKS_PER_NODE", "1"))[0],
        "MASTER_ADDR": first_host,
        "MASTER_PORT": str(20000 + int(slurm["SLURM_JOB_ID"]) % 10000),
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
