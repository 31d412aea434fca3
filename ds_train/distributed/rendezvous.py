"""Brings the ranks of a job together at a new store, which is torch.distributed's key-value server.

Rank 0 hosts the store. torchrun offers one of its own, but keeps it when it restarts the ranks, who would
then read the addresses and the failure of the attempt before. A prefix for each attempt would not do: the
nodes' torchruns count restarts differently, and NCCL's watchdog ignores prefixes. So torchrun's store serves
only to pass on the port of rank 0's.
"""

import os
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from ds_train.distributed.failure import POLL_SECONDS, end_now
from ds_train.distributed.watchdog import exit_if_stuck
from ds_train.errors import UserError, first_few
from ds_train.heartbeat import heartbeat

NEVER = timedelta(days=7)
"""The timeout that torch gets in place of none."""
PRESENT = "ds_train/present"
"""The store's key for the ranks that have arrived. Each adds a line with its rank and the world size."""
ATTEMPTS = "ds_train/attempts"
"""The key in torchrun's store for the number of times that rank 0 has started."""
TICKETS = "ds_train/tickets"
"""The key in torchrun's store for the number of requests for the port. `TICKETS/<number>` is an answer."""


class Rendezvous:
    """This rank's way to the store. The store never times out, since the watchdog knows better when to."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.awaited = [0]
        self.is_restart = int(os.getenv("TORCHELASTIC_RESTART_COUNT", 0)) > 0
        """Whether this rank knows that torchrun has restarted the job. Other ranks may not know."""

    def join(self, hang_timeout: float | None) -> dist.Store:
        """Return the store once all ranks have arrived, or exit if none comes for `hang_timeout` seconds."""
        if self.size == 1:
            return dist.HashStore()
        with exit_if_stuck(hang_timeout, self._name_awaited):
            # With a world size of 1, torch leaves the waiting to us.
            store = next(dist.rendezvous("env://", self.rank, world_size=1, timeout=NEVER))[0]
            answer_tickets = None
            if os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True":
                store, answer_tickets = self._move_to_own_store(store)
            try:
                self._wait_for_all(store, answer_tickets)
            except dist.DistError:
                end_now(f"Rank {self.rank} lost contact with rank 0, and stops. {self._name_awaited()}", 1)
        return store

    def _name_awaited(self) -> str:
        ranks = first_few([str(rank) for rank in self.awaited], 16)
        return f"Rank {ranks} has not arrived. Check that it has started, and can reach {_master_address()}."

    def _move_to_own_store(self, torchruns: dist.Store) -> tuple[dist.Store, Callable[[], None] | None]:
        """Return rank 0's store and, on rank 0, a function that tells the ranks that have asked its port.

        A rank asks under a number that is new, so it cannot get the answer of an earlier attempt.
        """
        host = os.environ["MASTER_ADDR"]
        if self.rank:
            port = int(torchruns.get(f"{TICKETS}/{torchruns.add(TICKETS, 1)}"))
            return dist.TCPStore(host, port, timeout=NEVER), None
        self.is_restart |= torchruns.add(ATTEMPTS, 1) > 1
        store, answered = dist.TCPStore(host, 0, is_master=True, timeout=NEVER, wait_for_workers=False), 0

        def answer_tickets() -> None:
            nonlocal answered
            asked = torchruns.add(TICKETS, 0)
            for ticket in range(answered + 1, asked + 1):
                torchruns.set(f"{TICKETS}/{ticket}", str(store.port))
            answered = asked

        return store, answer_tickets

    def _wait_for_all(self, store: dist.Store, answer_tickets: Callable[[], None] | None) -> None:
        """Say that this rank has arrived, and wait for the others. Each arrival counts as progress."""
        store.append(PRESENT, f"{self.rank} {self.size}\n")  # type: ignore[attr-defined]
        began = time.monotonic()
        while True:
            if answer_tickets:
                answer_tickets()
            sizes = {int(rank): int(size) for rank, size in map(bytes.split, store.get(PRESENT).splitlines())}
            if other := next((size for size in sizes.values() if size != self.size), None):
                message = (
                    f"The ranks disagree on how many they are: {self.size} or {other}. Give all nodes the "
                    "same command and, under srun, the same number of GPUs."
                )
                end_now(message, UserError.exit_status)
            if (awaited := [rank for rank in range(self.size) if rank not in sizes]) != self.awaited:
                self.awaited = awaited
                heartbeat()
            if not awaited:
                return
            time.sleep(min(POLL_SECONDS, (time.monotonic() - began) / 10))


def _master_address() -> str:
    return f"{os.getenv('MASTER_ADDR')}:{os.getenv('MASTER_PORT')}"
