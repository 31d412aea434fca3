"""Checks the `Loss` that a task returns, and splits it into the scalar to train on and the values to log.

Nothing here reads a value from the GPU between a forward and a backward pass, which would leave it idle.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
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
    weight: float | Tensor
    """How much this micro-batch counts in the step's mean loss. A tensor is read only by `read_weights`."""


def unpack_loss(loss: Loss, device: torch.device) -> tuple[Tensor, LoggedLoss]:
    """Return the fp32 scalar to differentiate and the values to log, or raise `UserError` for a bad loss."""
    if not isinstance(loss, Loss):
        raise UserError(
            f"The task's loss returned a {type(loss).__name__}. Return ds_train.task.Loss(value)."
        )
    value = _on(device, _scalar("value", loss.value)).float()
    # The mean of no items is NaN, but counts for nothing.
    weight: float | Tensor
    if isinstance(loss.weight, Tensor):
        weight = _on(device, _scalar("weight", loss.weight).detach()).to(torch.float64, copy=True)
        value = torch.where((weight == 0) & ~value.isfinite(), 0, value)
    elif (weight := _checked(float(loss.weight))) == 0:
        value = torch.where(value.isfinite(), value, 0)
    terms = {"loss": value, **loss.terms}
    # They are cloned because the mean from one of torch's losses holds on to the memory of all its elements.
    terms = {name: _scalar(name, term).detach().clone() for name, term in terms.items()}
    return value, LoggedLoss(terms, weight)


def read_weights(weights: list[float | Tensor]) -> list[float]:
    """Return the weights of a step's micro-batches as numbers, with at most one read from the device."""
    tensors = [weight for weight in weights if isinstance(weight, Tensor)]
    values = iter(torch.stack(tensors).tolist() if tensors else [])
    return [_checked(next(values)) if isinstance(weight, Tensor) else weight for weight in weights]


@contextmanager
def gradients_zeroed_if(condition: Tensor, parameters: Iterable[Tensor]) -> Iterator[None]:
    """Replace the gradients of the backward pass inside this block by zero, if the scalar `condition` holds.

    A micro-batch of weight zero needs this: its loss may be 0 / 0, and zero times that gradient is still NaN.
    """

    def zeroed(gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else gradient.masked_fill(condition, 0)

    with ExitStack() as hooks:
        for parameter in parameters:
            hooks.enter_context(parameter.register_hook(zeroed))
        yield


def _checked(weight: float) -> float:
    if not 0 <= weight < math.inf:
        raise UserError(f"The task's loss has the weight {weight}. It must be a finite number of 0 or more.")
    return weight


def _on(device: torch.device, scalar: Tensor) -> Tensor:
    """Move a scalar to the device. An upload waits for the GPU unless it is `non_blocking`."""
    return scalar.to(device, non_blocking=scalar.is_cpu)


def _scalar(name: str, value: Tensor | float) -> Tensor:
    if (tensor := torch.as_tensor(value)).numel() != 1:
        raise UserError(f"The {name} of the task's loss has the shape {tuple(tensor.shape)}. Take its mean.")
    return tensor.reshape(())
