"""Train video and 3D models on DeepSpeed, with the same result on any number of GPUs."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

__all__ = ["load_model"]


def load_model(path: str | os.PathLike[str], *, net: str | None = None, ema: bool = True) -> "nn.Module":
    """A network of a run, a checkpoint or an export, on the CPU in fp32 and in eval mode.

    By default it is the task's main network, with its EMA weights if it has any.
    """
    from ds_train.weights.loading import (
        load_model,  # Not at the top, so that `ds-train --help` needs no torch.
    )

    return load_model(os.fspath(path), net=net, ema=ema)


def __getattr__(name: str) -> Any:
    if name == "data":
        return importlib.import_module("ds_train.data")
    raise AttributeError(f"module 'ds_train' has no attribute {name!r}")
