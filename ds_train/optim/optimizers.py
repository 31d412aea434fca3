"""Registers the built-in optimizers.

Under ZeRO an optimizer sees flat shards instead of shaped parameters, so all of these but Muon work element
by element. ds-train supplies `params` and `on_gpu`, and the config gives the other arguments.
"""

import importlib
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch.optim import Optimizer

from ds_train.optim.muon import Decay, Muon
from ds_train.registry import OPTIMIZERS

Groups = list[dict[str, Any]]

OPTIMIZERS.register_module(module=Muon)


@OPTIMIZERS.register_module(name="AdamW")
def adamw(
    params: Groups,
    lr: NonNegativeFloat,
    betas: tuple[Decay, Decay] = (0.9, 0.999),
    eps: NonNegativeFloat = 1e-8,
    weight_decay: NonNegativeFloat = 0.01,
    on_gpu: bool = False,
) -> Optimizer:
    return _adam(params, on_gpu, decoupled=True, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


@OPTIMIZERS.register_module(name="Adam")
def adam(
    params: Groups,
    lr: NonNegativeFloat,
    betas: tuple[Decay, Decay] = (0.9, 0.999),
    eps: NonNegativeFloat = 1e-8,
    weight_decay: NonNegativeFloat = 0.0,
    on_gpu: bool = False,
) -> Optimizer:
    return _adam(params, on_gpu, decoupled=False, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


@OPTIMIZERS.register_module(name="SGD")
def sgd(
    params: Groups,
    lr: NonNegativeFloat,
    momentum: Decay = 0.0,
    nesterov: bool = False,
    weight_decay: NonNegativeFloat = 0.0,
    on_gpu: bool = False,
) -> Optimizer:
    return torch.optim.SGD(params, lr, momentum, weight_decay=weight_decay, nesterov=nesterov, fused=on_gpu)


def _adam(params: Groups, on_gpu: bool, decoupled: bool, **settings: Any) -> Optimizer:
    """Build apex's fused Adam on a GPU if it is installed, or else torch's. `decoupled` selects AdamW."""
    if on_gpu and (apex_adam := _apex_adam()):
        return apex_adam(params, adam_w_mode=decoupled, **settings)
    return (torch.optim.AdamW if decoupled else torch.optim.Adam)(params, fused=True, **settings)


def _apex_adam() -> type | None:
    """Return a subclass of NVIDIA apex's FusedAdam, or None if apex or its CUDA extension is missing."""
    try:
        importlib.import_module("amp_C")  # apex itself can be imported without this extension.
        from apex.optimizers import FusedAdam
    except ImportError:
        return None

    class ApexAdam(FusedAdam):
        """Counts steps per tensor, as torch does. apex counts calls, and ZeRO-3 makes one per sub-group."""

        def step(self) -> None:
            groups = [group for group in self.param_groups if group["params"]]
            for group in groups:
                group["step"] = int(self.state[group["params"][0]].get("step", 0))
            super().step()
            for group in groups:
                for master in group["params"]:
                    if master.grad is not None:
                        self.state[master]["step"] = torch.tensor(float(group["step"]))

    return ApexAdam
