"""Trades a few cheap operations in the backward pass for the memory of their results."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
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
        # The profiler would take the product that is begun and dropped for one that has run.
        contexts = nullcontext(), torch.profiler.record_function(UNCOUNTED)
        return checkpoint(method, module, *arguments, use_reentrant=False, context_fn=lambda: contexts)

    return cast(Method, run)
