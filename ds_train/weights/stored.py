"""Weights on disk, whatever wrote them, read one tensor at a time."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_train.errors import UserError, suggest
from ds_train.storage.fingerprints import InitialWeights
from ds_train.storage.tensor_files import Layout, TensorFile

UNNAMED = ""
"""The network of a file that does not say which one it holds."""

CLIP_KEYS = ("size", "resize", "num_frames", "stride", "fps")


@dataclass(frozen=True)
class StoredTensor:
    layout: Layout
    read: Callable[[], Tensor]
    parts: dict[str, "StoredTensor"] = field(default_factory=dict)
    """If the file has it quantised: its codes and then their scales, by their names there."""
    versions: tuple[int | None, ...] = ()
    """What `torch.save` noted of its module, and of each one above that."""

    @classmethod
    def of(cls, tensor: Tensor, versions: tuple[int | None, ...] = ()) -> "StoredTensor":
        if tensor.is_quantized:
            return cls(Layout(tuple(tensor.shape), torch.float32), tensor.dequantize, versions=versions)
        return cls(Layout.of(tensor), tensor.detach, versions=versions)


Weights = dict[str, StoredTensor]


@dataclass(frozen=True)
class StoredModel:
    path: Path
    nets: dict[str, Weights]
    """The main network comes first."""
    ema: dict[str, Weights] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    """As much of a config as the files hold: all of it, `task` and `custom_imports`, or nothing."""
    step: int | None = None
    is_ours: bool = False
    """Whether the weights are known to fit the stored task."""
    predict_options: dict[str, Any] = field(default_factory=dict)
    """Defaults for `predict`, taken from the training data. An export's file calls them `clips`."""
    assumed: str | None = None
    """What in the stored task is a guess."""
    origin: InitialWeights | None = None
    is_base: bool = False
    """Whether other sources are laid over it, and never the reverse."""

    def choose(self, net: str | None) -> str:
        """The name of the wanted network, which by default is the main one."""
        if net is None or list(self.nets) == [UNNAMED]:
            return next(iter(self.nets))
        if net not in self.nets:
            raise UserError(f"{self.path} has no network {net!r}. {suggest(net, self.nets)}")
        return net

    def weights(self, net: str, *, ema: bool) -> Weights:
        """An EMA has no frozen parameters and no buffers, so it is laid over the live weights."""
        return self.nets[net] | (self.ema.get(net, {}) if ema else {})


def predict_options_of(config: Mapping[str, Any], further_keys: Iterable[str] = ()) -> dict[str, Any]:
    train = config.get("data", {}).get("train", {})
    return {key: train[key] for key in (*CLIP_KEYS, *further_keys) if key in train}


def stored(tensors: Mapping[str, Tensor]) -> Weights:
    return {name: StoredTensor.of(tensor) for name, tensor in tensors.items()}


def in_safetensors(paths: list[Path]) -> Weights:
    return {
        name: StoredTensor(layout, partial(file.read, name))
        for file in map(TensorFile, paths)
        for name, layout in file.layouts.items()
    }
