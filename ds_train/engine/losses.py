"""Checks the `Loss` that a task returns, and splits it into the scalar to train on and the values to log."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ds_train.errors import UserError
from ds_train.task import Loss


@dataclass(frozen=True)
class LoggedLoss:
    """The detached values of a micro-batch's loss, which are kept for the log after its backward pass."""

    terms: dict[str, Tensor]
    """Scalars on the device, the loss itself among them as "loss"."""
    weight: float
    """How much this micro-batch counts in the step's mean loss."""


def unpack_loss(loss: Loss, device: torch.device) -> tuple[Tensor, LoggedLoss]:
    """Return the fp32 scalar to differentiate and the values to log, or raise `UserError` for a bad loss."""
    if not isinstance(loss, Loss):
        raise UserError(
            f"The task's loss returned a {type(loss).__name__}. Return ds_train.task.Loss(value)."
        )
    weight = float(_scalar("weight", loss.weight).item() if isinstance(loss.weight, Tensor) else loss.weight)
    if not 0 <= weight < math.inf:
        raise UserError(f"The task's loss has the weight {weight}. It must be a finite number of 0 or more.")
    value = _scalar("value", loss.value).to(device, torch.float32)
    if weight == 0 and not value.isfinite():  # The mean of no items is NaN, but counts for nothing.
        value = torch.zeros_like(value)
    terms = {"loss": value, **loss.terms}
    # They are cloned because the mean from one of torch's losses holds on to the memory of all its elements.
    terms = {name: _scalar(name, term).detach().clone() for name, term in terms.items()}
    return value, LoggedLoss(terms if weight else {"loss": terms["loss"]}, weight)


def _scalar(name: str, value: Tensor | float) -> Tensor:
    if (tensor := torch.as_tensor(value)).numel() != 1:
        raise UserError(f"The {name} of the task's loss has the shape {tuple(tensor.shape)}. Take its mean.")
    return tensor.reshape(())
