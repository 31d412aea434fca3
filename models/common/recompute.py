"""Saves memory by repeating a method's cheap operations in the backward pass.

This is activation checkpointing for one method of a module, whose intermediate results are then not stored.
"""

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
"""Parameters, each as the module that owns it, its name there, and its value."""


def recomputed(method: Method) -> Method:
    """Decorate a module's method so that, in training, only its arguments are kept for the backward pass.

    The backward pass runs the method again. The method should end with its only matrix product or
    convolution: the second run stops once it has that operation's inputs, so the costly part is not repeated.

    Give the module's class `recompute_cheap_ops = True`, so that the config's key of that name can turn this
    off. A module without that attribute always recomputes.
    """

    @functools.wraps(method)
    def run(module: nn.Module, *arguments: Any) -> Any:
        if not (module.training and torch.is_grad_enabled() and getattr(module, "recompute_cheap_ops", True)):
            return method(module, *arguments)
        if torch.compiler.is_compiling():
            return checkpoint(method, module, *arguments, use_reentrant=False)
        if torch._C._are_functorch_transforms_active():  # These transforms do not support checkpointing.
            return method(module, *arguments)
        weights = _weights_of(module)

        def with_same_weights(*arguments: Any) -> Any:
            with _using_weights(module, weights):
                return method(module, *arguments)

        # The profiler would otherwise count the product that the second run starts and then abandons.
        contexts = nullcontext(), torch.profiler.record_function(UNCOUNTED)
        return checkpoint(with_same_weights, *arguments, use_reentrant=False, context_fn=lambda: contexts)

    return cast(Method, run)


def _weights_of(module: nn.Module) -> Weights:
    """List every parameter with its module and name. Unlike indexing, `items` triggers no ZeRO-3 gather."""
    return [(owner, name, weight) for owner in module.modules() for name, weight in owner._parameters.items()]


@contextmanager
def _using_weights(module: nn.Module, weights: Weights) -> Iterator[None]:
    """Put `weights` into their modules for the duration of the block.

    Weights that `torch.func.functional_call` swapped in for the first run are gone again by the second.
    """
    current = _weights_of(module)
    try:
        for owner, name, weight in weights:
            owner._parameters[name] = weight
        yield
    finally:
        for owner, name, weight in current:
            owner._parameters[name] = weight
