"""Prevents backward passes other than the loop's own from giving parameters a gradient.

Reentrant activation checkpointing runs a nested backward pass inside the loop's. That hides its parameters
from the outer graph, and can give one parameter several gradients, which ZeRO-2 and ZeRO-3 would mix up
across ranks. So torch's reentrant checkpoint is switched to its non-reentrant form, and any other nested pass
is refused at those stages. A loss that calls `backward()` itself is refused at every stage.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint, set_checkpoint_early_stop

from ds_train.errors import UserError
from ds_train.patching import patched


def without_reentrant_checkpoints() -> AbstractContextManager[None]:
    """Return a context in which `torch.utils.checkpoint` ignores `use_reentrant=True`.

    It patches the autograd function underneath, so it works however a model has imported `checkpoint`.
    """
    reentrant = CheckpointFunction.apply

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *arguments: Any) -> Any:
        if not any(isinstance(value, Tensor) and value.requires_grad for value in arguments):
            return reentrant(function, preserve_rng_state, *arguments)  # No backward pass will come.
        with set_checkpoint_early_stop(False):
            return checkpoint(
                function, *arguments, use_reentrant=False, preserve_rng_state=preserve_rng_state
            )

    return patched(CheckpointFunction, apply=staticmethod(apply))


class BackwardGuard:
    """Raises `UserError` for a gradient that does not come from the loop's backward pass.

    Create it before the engine, so that its hooks run before DeepSpeed's.
    """

    def __init__(self, net: str, trained: Mapping[str, nn.Parameter], stage: int) -> None:
        self.allows_nested = stage < 2
        self.graph_task: int | None = None
        """Autograd's id of the loop's backward pass while that runs, or else None."""
        for name, parameter in trained.items():
            parameter.register_post_accumulate_grad_hook(functools.partial(self._check, f"{net}.{name}"))

    @contextmanager
    def backward_from(self, loss: Tensor) -> Iterator[None]:
        """Treat the backward pass that starts at `loss` inside this block as the loop's own."""
        loss.register_hook(lambda _: setattr(self, "graph_task", torch._C._current_graph_task_id()))
        yield
        self.graph_task = None

    def _check(self, name: str, _parameter: Tensor) -> None:
        if self.graph_task is None:
            raise UserError(
                f"The task's loss calls backward() itself, which gives {name} a gradient that the loop "
                "cannot scale or share. Return the loss instead. For an inner gradient, use autograd.grad."
            )
        if not self.allows_nested and torch._C._current_graph_task_id() != self.graph_task:
            raise UserError(
                f"{name} gets its gradient from a reentrant backward pass, such as that of a library's own "
                "activation checkpointing, which ZeRO-2 and ZeRO-3 cannot share between ranks. Use "
                "torch.utils.checkpoint, or engine.zero_stage=1."
            )
