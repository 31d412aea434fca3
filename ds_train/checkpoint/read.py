"""Reads any range of any tensor of a checkpoint, whatever layout wrote it."""

import functools
import zlib
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from ds_train.checkpoint.manifest import Damaged, read_manifest
from ds_train.storage.tensor_files import BLOCK_BYTES, DTYPES, Layout, TensorFile


class Checkpoint:
    """Keys are `<net>/<kind>/<name>`. The kinds are `weights`, `ema` and `optimizer.<state>`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_manifest(path)
        self.layouts = {
            key: Layout(each.shape, DTYPES[each.dtype]) for key, each in self.manifest.tensors.items()
        }

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the files against the manifest."""
        for name, entry in list(self.manifest.files.items())[rank::ranks]:
            if not (path := self.path / name).is_file():
                raise Damaged(f"{self.path} is damaged: {name} is missing.")
            if (size := path.stat().st_size) != entry.bytes:
                raise Damaged(
                    f"{self.path} is damaged: {name} has {size:,} bytes instead of {entry.bytes:,}."
                )
            checksum = 0
            with path.open("rb") as file:
                while block := file.read(BLOCK_BYTES):
                    checksum = zlib.crc32(block, checksum)
            if checksum != entry.crc32:
                raise Damaged(f"{self.path} is damaged: {name} fails its checksum.")

    def keys(self, net: str, kind: str) -> dict[str, str]:
        """The key of each name of a state dict, the further names of tied tensors included."""
        prefix = f"{net}/{kind}/"
        keys = {key.removeprefix(prefix): key for key in self.layouts if key.startswith(prefix)}
        return keys | {
            alias: keys[name] for alias, name in self.manifest.nets[net].aliases.items() if name in keys
        }

    def tensor(self, key: str) -> Tensor:
        return self.read(key, 0, self.layouts[key].elements).view(self.layouts[key].shape)

    def read(self, key: str, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop` of the flattened tensor."""
        values, filled = torch.empty(stop - start, dtype=self.layouts[key].dtype), 0
        for file, offset in self._places[key]:
            first, end = max(start, offset), min(stop, offset + file.layouts[key].elements)
            if first < end:
                file.read_into(values[first - start : end - start], key, first - offset)
                filled += end - first
        if filled != len(values):
            raise Damaged(f"{self.path} is damaged: its files do not cover {key} exactly once.")
        return values

    @functools.cached_property
    def _places(self) -> dict[str, list[tuple[TensorFile, int]]]:
        places = defaultdict(list)
        for name in self.manifest.files:
            if name.endswith(".safetensors"):
                file = TensorFile(self.path / name)
                for key, start in file.metadata.items():
                    places[key].append((file, int(start)))
        return places
