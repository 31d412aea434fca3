"""Holds a rank's part of a checkpoint, and copies it into host memory so that training can go on."""

import dataclasses
import mmap
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from ds_train.checkpoint.manifest import Manifest
from ds_train.checkpoint.write import Range
from ds_train.distributed.ranks import Ranks
from ds_train.errors import RunError
from ds_train.heartbeat import heartbeat
from ds_train.monitor.host_memory import available_host_bytes

ALIGNMENT = 16
USABLE_SHARE = 0.75
"""The snapshots of a node's ranks may take this share of its free memory. The rest is left to loaders."""


@dataclass(frozen=True)
class Snapshot:
    """What one rank contributes to a checkpoint."""

    ranges: list[Range]
    """This rank's share of the tensors that training changes."""
    frozen: dict[str, list[Range]]
    """Its share of each network's frozen parameters. They never change, so they are never copied."""
    manifest: Manifest
    """The manifest without its `files`, `frozen` and `tensors`, which saving fills in."""
    listing: bytes
    """The content of data.json. Only rank 0 has it."""


def bytes_for(ranges: Sequence[Range]) -> int:
    """Return the memory that a copy of these ranges takes."""
    return sum(part.values.nbytes + -part.values.nbytes % ALIGNMENT for part in ranges)


class SnapshotMemory:
    """The host memory for one snapshot. It is kept between saves, since new pages are slow to fill."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._memory: Tensor | None = None
        self._is_pinned = False
        self._filling: threading.Thread | None = None

    def reserve(self, size: int) -> bool:
        """Make room for `size` bytes, and return whether every rank has it. All ranks must call this."""
        if self._filling:
            self._filling.join()
        if self._memory is None or len(self._memory) < size:
            self._release()
            if size * self.ranks.local_size <= USABLE_SHARE * available_host_bytes():
                with suppress(OSError):  # `ulimit -v` refuses it.
                    self._memory = _map(size + size // 128 + ALIGNMENT)  # Extra state may grow a little.
        # No page is used before this exchange, so the ranks of a node have all seen the same free memory.
        if not all(self.ranks.gather(self._memory is not None)):
            self._release()
        if self._memory is not None and self.ranks.device.type == "cuda" and not self._is_pinned:
            _pin(self._memory)
            self._is_pinned = True
        return self._memory is not None

    def start_filling(self) -> None:
        """Have a thread use every reserved page once, so that the first copy is as fast as the others."""
        assert self._memory is not None, "no memory is reserved"
        self._filling = threading.Thread(target=self._memory.zero_)
        self._filling.start()

    def copy(self, snapshot: Snapshot) -> Snapshot:
        """Return a snapshot that training cannot change. It overwrites the previous one."""
        assert self._memory is not None, "no memory is reserved"
        ranges, offset = [], 0
        for part in snapshot.ranges:
            values = self._memory[offset : offset + part.values.nbytes].view(part.values.dtype)
            values.copy_(part.values.detach(), non_blocking=True)
            ranges.append(dataclasses.replace(part, values=values))
            offset += bytes_for([part])
            heartbeat()
        if self.ranks.device.type == "cuda":
            torch.cuda.synchronize(self.ranks.device)
        return dataclasses.replace(snapshot, ranges=ranges)

    def _release(self) -> None:
        if self._memory is not None and self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr())
        self._memory, self._is_pinned = None, False


def _pin(memory: Tensor) -> None:
    """Pin memory in place, since torch rounds the size of its own pinned tensors up to a power of two."""
    if status := int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(memory), 0)):
        raise RunError(
            f"CUDA cannot pin {len(memory) / 2**20:,.0f} MiB of host memory for saving in the background "
            f"(its error {status}). Give the job more memory, or set checkpoint.background=False."
        )


def _map(size: int) -> Tensor:
    """Return new memory that forked loader workers do not inherit, or each could keep an old snapshot."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    for advice in (mmap.MADV_DONTFORK, mmap.MADV_HUGEPAGE):
        with suppress(OSError):  # Not every kernel takes it.
            memory.madvise(advice)
    return torch.frombuffer(memory, dtype=torch.uint8)
