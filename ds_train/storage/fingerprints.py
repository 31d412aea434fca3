"""Fingerprints of the weights that a run began with, by which a later job tells a moved file from another."""

import base64
from collections.abc import Mapping

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from ds_train.storage.module_state import saved_tensors
from ds_train.task import Task

SAMPLES = 4096
TOLERANCE = 1e-5
"""Two kinds of CPU round the same random start differently."""


class PartFingerprint(BaseModel):
    path: str
    fingerprint: str


class InitialWeights(BaseModel):
    nets: dict[str, str] = {}
    """As the task's constructor left them."""
    parts: dict[str, PartFingerprint] = {}
    """The task's pretrained parts, by their keys."""
    helpers: dict[str, str] = {}
    """As training uses them."""


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Return two numbers for each tensor, as text: the norm of an even sample of it, and a projection."""
    directions = torch.arange(SAMPLES, dtype=torch.float64).square().cos()
    numbers = []
    for name in sorted(tensors):
        flat = tensors[name].detach().to_dense().flatten()
        sample = flat[:: len(flat) // SAMPLES + 1].cpu()
        sample = (sample.real if sample.is_complex() else sample).double().nan_to_num(0, 0, 0)
        numbers.append([float(sample.norm()), float(sample @ directions[: len(sample)])])
    return base64.b64encode(np.array(numbers, dtype="<f8").clip(-1e38, 1e38).astype("<f4").tobytes()).decode()


def helper_fingerprints(task: Task) -> dict[str, str]:
    """What a helper shares with a network is left out, since checkpoints hold that."""
    stored = {tensor for net in task.nets.values() for tensor in saved_tensors(net).values()}
    return {
        name: fingerprint(
            {key: tensor for key, tensor in saved_tensors(helper).items() if tensor not in stored}
        )
        for name, helper in task.helpers.items()
    }


def are_alike(first: str, second: str) -> bool:
    return len(first) == len(second) and not differing_tensors(first, second).any()


def differing_tensors(first: str, second: str) -> np.ndarray:
    """Return a flag for each tensor of two fingerprints that have equally many."""
    old, new = (np.frombuffer(base64.b64decode(text), dtype="<f4").reshape(-1, 2) for text in (first, second))
    return (np.abs(old - new) > TOLERANCE * old[:, :1]).any(axis=1)
