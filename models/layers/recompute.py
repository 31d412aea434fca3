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
        weights = [(each, name, own) for each in module.modules() for name, own in each._parameters.items()]

        def bound(*arguments: Any) -> Any:
            with _holding(weights):
                return method(module, *arguments)

        # The profiler would take the product that is begun and dropped for one that has run.
        contexts = nullcontext(), torch.profiler.record_function(UNCOUNTED)
        return checkpoint(bound, *arguments, use_reentrant=False, context_fn=lambda: contexts)

    return cast(Method, run)


@contextmanager
def _holding(weights: list[tuple[nn.Module, str, Any]]) -> Iterator[None]:
    """Weights that `torch.func.functional_call` lent to the first run are gone by the second."""
    # Unlike indexing, `items` makes ZeRO-3 gather nothing.
    present = [dict(module._parameters.items())[name] for module, name, _ in weights]
    try:
        for module, name, weight in weights:
            module._parameters[name] = weight
        yield
    finally:
        for (module, name, _), weight in zip(weights, present, strict=True):
            module._parameters[name] = weight
