"""Verifies a checkpoint and reads its tensors, whatever number of ranks and ZeRO stage wrote it.

Each rank's file holds ranges of flattened tensors. A read gathers its elements from the files that overlap
it.
"""

import functools
import logging
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from ds_train.checkpoint.manifest import DamagedCheckpoint, read_manifest
from ds_train.distributed.ranks import Ranks
from ds_train.heartbeat import heartbeat
from ds_train.storage.tensor_files import BLOCK_BYTES, DTYPES, Layout, TensorFile

log = logging.getLogger(__name__)


class Checkpoint:
    """A checkpoint that is open for reading.

    A tensor's key is `<net>/<kind>/<name>`. The kinds are `weights`, `ema` (their moving average) and
    `optimizer.<state>`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_manifest(path)
        self.layouts = {
            key: Layout(entry.shape, DTYPES[entry.dtype]) for key, entry in self.manifest.tensors.items()
        }

    def verify(self, rank: int = 0, ranks: int = 1, only: Iterable[str] | None = None) -> None:
        """Raise `DamagedCheckpoint` unless this rank's share of the files, or of `only`, is as saved."""
        for name in list(only or self.manifest.files)[rank::ranks]:
            entry = self.manifest.files[name]
            if not (path := self.path / name).is_file():
                raise DamagedCheckpoint(f"{self.path} is damaged: {name} is missing.")
            if (size := path.stat().st_size) != entry.bytes:
                raise self._changed(name, f"has {size:,} bytes instead of {entry.bytes:,}")
            checksum = 0
            with path.open("rb") as file:
                while block := file.read(BLOCK_BYTES):
                    checksum = zlib.crc32(block, checksum)
                    heartbeat()
            if checksum != entry.crc32:
                raise self._changed(name, "fails its checksum")

    def _changed(self, name: str, how: str) -> DamagedCheckpoint:
        """Return the error for a file that has changed, which says if other checkpoints have it too."""
        is_shared = (self.path / name).stat().st_nlink > 1
        note = " Other checkpoints share that file through hard links." if is_shared else ""
        return DamagedCheckpoint(f"{self.path} is damaged: {name} {how}.{note}")

    def keys(self, net: str, kind: str) -> dict[str, str]:
        """Map a network's state dict names to tensor keys. A tied tensor appears under all its names."""
        prefix = f"{net}/{kind}/"
        keys = {key.removeprefix(prefix): key for key in self.layouts if key.startswith(prefix)}
        return keys | {
            alias: keys[name] for alias, name in self.manifest.nets[net].aliases.items() if name in keys
        }

    def tensor(self, key: str) -> Tensor:
        return self.read(key, 0, self.layouts[key].elements).view(self.layouts[key].shape)

    def read(self, key: str, start: int, stop: int) -> Tensor:
        """Return the elements `start:stop` of the flattened tensor `key`."""
        values, filled = torch.empty(stop - start, dtype=self.layouts[key].dtype), 0
        for file, offset in self._ranges[key]:
            first, end = max(start, offset), min(stop, offset + file.layouts[key].elements)
            if first < end:
                file.read_into(values[first - start : end - start], key, first - offset)
                filled += end - first
        if filled != len(values):
            raise DamagedCheckpoint(f"{self.path} is damaged: its files do not cover {key} exactly once.")
        return values

    @functools.cached_property
    def _ranges(self) -> dict[str, list[tuple[TensorFile, int]]]:
        """Map each key to the files that hold a range of it, each with the index where its range starts."""
        ranges = defaultdict(list)
        for name in self.manifest.files:
            if name.endswith(".safetensors"):
                file = TensorFile(self.path / name)
                for key, start in file.metadata.items():
                    ranges[key].append((file, int(start)))
        return ranges


def open_newest_undamaged(candidates: list[Path], ranks: Ranks, advice: str = "") -> Checkpoint:
    """Open the first of `candidates`, which come newest first, that passes its checksums.

    All `ranks` must call this, and each checks a share of the files. If every candidate is damaged, `advice`
    ends the error's message.
    """
    for path in candidates:
        damage = None
        try:
            checkpoint = Checkpoint(path)
            checkpoint.verify(ranks.rank, ranks.size)
        except DamagedCheckpoint as error:
            damage = str(error)
        if (damage := next(filter(None, ranks.gather(damage)), None)) is None:
            return checkpoint
        if path != candidates[-1]:
            log.warning("%s Trying the one before.", damage)
    raise DamagedCheckpoint(f"{damage} {advice}".rstrip())
