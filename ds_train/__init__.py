"""Train video and 3D models on DeepSpeed, with the same result on any number of GPUs."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

__all__ = ["load_model"]


def load_model(path: str | os.PathLike[str], *, net: str | None = None, ema: bool = True) -> "nn.Module":
    """Load one network from a run, a checkpoint or an export, on the CPU, in fp32 and in eval mode.

    By default it is the task's main network, with its EMA weights if it has any.
    """
    from ds_train.weights import loading  # It is imported late, so that `ds-train --help` needs no torch.

    return loading.load_model(os.fspath(path), net=net, ema=ema)


def __getattr__(name: str) -> Any:
    """Import `ds_train.data` on first use, so that `import ds_train` alone is enough to reach it."""
    if name == "data":
        return importlib.import_module("ds_train.data")
    raise AttributeError(f"module 'ds_train' has no attribute {name!r}")
