"""Exchanges short messages between the ranks' hosts, without involving their GPUs.

A host runs ahead of its GPU, and queues work for it. A collective on the GPU would join the end of that
queue, so reading its result would leave the GPU idle until the host has queued more. These messages go
through the store instead, which is torch.distributed's key-value server. Unlike a second process group on
Gloo, that needs no network setting beyond the address at which the ranks have already met.
"""

import torch.distributed as dist

ARRIVALS = "ds_train/arrivals"
"""The store's key for the number of messages that all ranks have sent so far."""


class HostExchange:
    """An all-gather through the store. Only the main thread, or a backward pass of it, may use it."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.round = 0

    def all_gather(self, message: str) -> list[str]:
        """Send one line of text, and return those of all ranks in rank order. All ranks must call this."""
        self.round += 1
        messages, complete = _keys(self.round)
        self.store.append(messages, f"{self.rank} {message}\n")  # type: ignore[attr-defined]
        place = self.store.add(ARRIVALS, 1) % self.size
        if place == 0:
            self.store.set(complete, "")
        elif place == 1:  # The first to arrive has time to tidy up. All ranks are past the round before last.
            for key in _keys(self.round - 2):
                self.store.delete_key(key)
        lines = self.store.multi_get([messages, complete])[0].decode().splitlines()  # It waits for both keys.
        by_rank = dict(line.split(" ", 1) for line in lines)
        return [by_rank[str(rank)] for rank in range(self.size)]


def _keys(number: int) -> tuple[str, str]:
    """Return the store's keys for the messages of a round, and for the sign that all have arrived."""
    return f"ds_train/round/{number}", f"ds_train/round/{number}/complete"
