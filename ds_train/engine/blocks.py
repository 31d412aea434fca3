"""Activation checkpointing and compilation of the blocks that a model marks."""

import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from ds_train.config.schema import Engine
from ds_train.storage.module_state import saved_buffers


def modules_marked(module: nn.Module, mark: str) -> list[nn.Module]:
    """The outermost modules that have this attribute set."""
    if getattr(module, mark, False):
        return [module]
    return list(dict.fromkeys(block for child in module.children() for block in modules_marked(child, mark)))


def prepare_blocks(module: nn.Module, engine: Engine) -> None:
    """We replace `forward` and wrap no module: names stay, and ZeRO-3's hooks on a block stay outside."""
    blocks = modules_marked(module, "checkpointable")
    if engine.compile:
        # All blocks of a class share one code object, which each new shape compiles again.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 128)
        mode = "default" if engine.compile is True else engine.compile
        for block in blocks or [module]:
            block.forward = torch.compile(block.forward, mode=mode, dynamic=False)
    for block in blocks:
        if engine.activation_checkpointing or getattr(block, "always_checkpointed", False):
            block.forward = functools.partial(_checkpointed, block, block.forward)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    def contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        before = [(owner, name, getattr(owner, name).clone()) for _, owner, name in saved_buffers(block)]
        return nullcontext(), _BoundBuffers(before)

    # A block may change a list or dict that it is given, as a cache. Its second run gets them as they were.
    given, runs = _copied((args, kwargs)), itertools.count()

    def run(*_: Tensor) -> Any:
        own_args, own_kwargs = _copied(given) if next(runs) else first.pop()
        return forward(*own_args, **own_kwargs)

    first = [(args, kwargs)]
    # The reentrant form, and DeepSpeed's own, never train a block whose input needs no gradient.
    return checkpoint(
        run,
        *(each for each in tree_leaves(given) if isinstance(each, Tensor)),
        use_reentrant=False,
        context_fn=contexts,
    )


def _copied(value: Any) -> Any:
    """New lists and dicts around the same tensors."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


class _BoundBuffers(AbstractContextManager[None]):
    """Each further run of a block sees the buffers that the first saw, and its updates are thrown away.

    A gradient penalty walks the block backward twice, so this is entered more than once.
    """

    def __init__(self, buffers: list[tuple[nn.Module, str, Tensor]]) -> None:
        self.buffers = buffers
        self.replaced: list[list[Tensor]] = []

    def __enter__(self) -> None:
        self.replaced.append([getattr(owner, name) for owner, name, _ in self.buffers])
        for owner, name, buffer in self.buffers:
            setattr(owner, name, buffer.clone())

    def __exit__(self, *_: object) -> None:
        for (owner, name, _first), buffer in zip(self.buffers, self.replaced.pop(), strict=True):
            setattr(owner, name, buffer)
