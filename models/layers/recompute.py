"""Trades a few cheap operations in the backward pass for the memory of their results."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

Method = TypeVar("Method", bound=Callable[..., Any])


def recomputed(method: Method) -> Method:
    """In training, this method of a module keeps only its arguments, and runs again in the backward pass.

    It should end in its one product or convolution: the second run stops as soon as it has that one's inputs.
    """

    @functools.wraps(method)
    def run(module: nn.Module, *arguments: Any) -> Any:
        if not (module.training and torch.is_grad_enabled()):
            return method(module, *arguments)
        return checkpoint(method, module, *arguments, use_reentrant=False)

    return cast(Method, run)
