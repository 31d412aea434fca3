"""Trades a few cheap operations in the backward pass for the memory of their results."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ds_train.task import UNCOUNTED

Method = TypeVar("Method", bound=Callable[..., Any])
Weights = list[tuple[nn.Module, str, Any]]


def recomputed(method: Method) -> Method:
    """In training, this method of a module keeps only its arguments, and runs again in the backward pass.

    It should end in its one product or convolution: the second run stops as soon as it has that one's inputs.
    """

    @functools.wraps(method)
    def run(module: nn.Module, *arguments: Any) -> Any:
        if not (module.training and torch.is_grad_enabled()):
            return method(module, *arguments)
        if torch.compiler.is_compiling():
            return checkpoint(method, module, *arguments, use_reentrant=False)
        if torch._C._are_functorch_transforms_active():  # They refuse checkpoints.
            return method(module, *arguments)
        weights = _weights_of(module)

        def bound(*arguments: Any) -> Any:
            with _holding(module, weights):
                return method(module, *arguments)

        # The profiler would take the product that is begun and dropped for one that has run.
        contexts = nullcontext(), torch.profiler.record_function(UNCOUNTED)
        return checkpoint(bound, *arguments, use_reentrant=False, context_fn=lambda: contexts)

    return cast(Method, run)


def _weights_of(module: nn.Module) -> Weights:
    """Unlike indexing, `items` makes ZeRO-3 gather nothing."""
    return [(owner, name, weight) for owner in module.modules() for name, weight in owner._parameters.items()]


@contextmanager
def _holding(module: nn.Module, weights: Weights) -> Iterator[None]:
    """Weights that `torch.func.functional_call` lent to the first run are gone by the second."""
    present = _weights_of(module)
    try:
        for owner, name, weight in weights:
            owner._parameters[name] = weight
        yield
    finally:
        for owner, name, weight in present:
            owner._parameters[name] = weight
