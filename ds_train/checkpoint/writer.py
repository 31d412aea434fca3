"""Runs a save on a thread beside training, and lets the threads of all ranks exchange values.

Writing, syncing and checksumming release Python's interpreter lock, so the thread takes little from training.
"""

import json
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ds_train.distributed.exchange import HostExchange
from ds_train.distributed.failure import job_store
from ds_train.distributed.ranks import Ranks


class WriterRanks:
    """The ranks as a save sees them, on whichever thread it runs. Construct it on the main thread.

    `Ranks.gather` belongs to training. This has its own connection and keys, and never uses a device, so a
    checkpoint is committed even while the ranks are in the middle of a step.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.rank, self.size, self.is_first = ranks.rank, ranks.size, ranks.is_first
        self._exchange = None
        if ranks.size > 1:
            store = dist.PrefixStore("writers", job_store().clone())
            self._exchange = HostExchange(store, ranks.rank, ranks.size)

    def gather(self, value: Any) -> list[Any]:
        """Exchange one value as JSON, and return those of all ranks in rank order. All must call this."""
        text = json.dumps(value)
        return list(map(json.loads, self._exchange.all_gather(text) if self._exchange else [text]))


class WriterThread(threading.Thread):
    """A thread that keeps the error of its work, for the main thread to raise."""

    def __init__(self, work: Callable[[], None], device: torch.device) -> None:
        super().__init__(name="checkpoint writer", daemon=True)
        self.work, self.device = work, device
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            if self.device.type == "cuda":  # Frozen parameters may be read from it.
                torch.cuda.set_device(self.device)
            self.work()
        except BaseException as error:
            self.error = error
