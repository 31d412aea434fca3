"""Lets a model share its tokens out among ranks, for `engine.sequence_parallel` (Ulysses).

The ranks of a group have the same micro-batch and the same seed. A model says where its tokens part, attend
and meet again, and its task sets `Task.sequence_parallel_heads`:

    split         keeps this rank's tokens
    attention     attends over the tokens of all ranks
    join          returns all tokens again
    dropout       drops the same elements at any degree
    draw          makes other random numbers while the tokens are split
    parallelise   adds the first three to a model that others wrote

Between `split` and `join`, everything but `attention` must treat each token by itself. At degree 1, and
outside a training job, nothing is split and `attention` is torch's own. engine/sequence/ has the exchange.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ds_train.errors import UserError, suggest
from ds_train.patching import patched

Result = TypeVar("Result")


class Backend(Protocol):
    """What the engine installs behind this module's functions."""

    def split(self, x: Tensor, dim: int) -> Tensor: ...
    def join(self, x: Tensor, dim: int) -> Tensor: ...
    def locate(self, x: Tensor, dim: int) -> tuple[int, int]: ...
    def draw(self, make: Callable[[], Result]) -> Result: ...
    def attention(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor: ...


_backend: Backend | None = None
"""This is no context variable, since autograd recomputes a GPU's activations in a thread of its own."""


@contextmanager
def installed(backend: Backend) -> Iterator[None]:
    """Split tokens through `backend` inside this block. Only the engine calls this."""
    global _backend
    before, _backend = _backend, backend
    try:
        yield
    finally:
        _backend = before


def split(x: Tensor, dim: int) -> Tensor:
    """Return this rank's consecutive tokens along `dim`, of a tensor that all ranks of the group have.

    The first ranks get one more if the count does not divide, and the last may get none.
    """
    return x if _backend is None else _backend.split(x, dim)


def join(x: Tensor, dim: int) -> Tensor:
    """Return the tokens of all ranks of the group, concatenated along `dim`."""
    return x if _backend is None else _backend.join(x, dim)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `scaled_dot_product_attention` of split queries over split keys, all (B, heads, tokens, D).

    `attn_mask` is not split: it covers the tokens of all ranks. For keys that are not split, as in
    cross-attention to a text, call torch's own function.
    """
    attend: Any = F.scaled_dot_product_attention if _backend is None else _backend.attention
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    return attend(query, key, value, attn_mask=attn_mask, **options)


@torch.compiler.disable
def draw(make: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Return `make(*args, **kwargs)`, which may draw random numbers although the tokens are split.

    Its shape must not depend on this rank's tokens. Stochastic depth's one number for each sample does not.
    """
    bound = functools.partial(make, *args, **kwargs)
    return bound() if _backend is None else _backend.draw(bound)


def dropout(x: Tensor, p: float, training: bool = True, *, dim: int) -> Tensor:
    """Apply dropout to tokens that are split along `dim`, with the same result at any degree."""
    if not training or p == 0:
        return x
    return x * _kept_elements(x, p, dim) * (1 / (1 - p) if p < 1 else 0)


@torch.compiler.disable
def _kept_elements(x: Tensor, p: float, dim: int) -> Tensor:
    """Draw a dropout mask for the tokens of all ranks, at one byte an element, and return the part for x."""
    shape = list(x.shape)
    start, shape[dim] = (0, x.shape[dim]) if _backend is None else _backend.locate(x, dim)
    mask = draw(x.new_empty(shape, dtype=torch.bool).bernoulli_, 1 - p)
    return mask.narrow(dim, start, x.shape[dim]).clone()


def parallelise(
    model: nn.Module,
    *,
    self_attention: Sequence[str],
    split_inputs: Mapping[str, Mapping[str, int]] | None = None,
    split_outputs: Mapping[str, int] | None = None,
    join_outputs: Mapping[str, int] | None = None,
) -> None:
    """Make a model split its tokens, without a change to its code or to the names of its weights.

    Submodules are named as in `named_modules`, where `*` stands for one part of a name and "" for the model.
    `split_inputs` gives the dimension of the tokens for arguments of their `forward`, and `split_outputs` and
    `join_outputs` for what they return. A value may be a tensor, a tuple of tensors, or None. Inside the
    modules of `self_attention`, each call of `F.scaled_dot_product_attention` becomes one of `attention`.
    """
    for pattern, dims in (split_inputs or {}).items():
        for name, module in _matching(model, pattern):
            hook = functools.partial(_split_inputs, dict(dims), _argument_names(name, module, dims))
            module.register_forward_pre_hook(hook, with_kwargs=True)
    for function, outputs in ((split, split_outputs), (join, join_outputs)):
        for pattern, dim in (outputs or {}).items():
            for _, module in _matching(model, pattern):
                module.register_forward_hook(functools.partial(_map_output, function, dim))
    for name, module in dict(
        pair for pattern in self_attention for pair in _matching(model, pattern)
    ).items():
        module.forward = functools.partial(_self_attention, name, module.forward)


def _matching(model: nn.Module, pattern: str) -> list[tuple[str, nn.Module]]:
    """Return the submodules that the pattern names, or raise `UserError` if there are none."""
    modules = dict(model.named_modules())
    found = [
        (name, module)
        for name, module in modules.items()
        if name.count(".") == pattern.count(".")
        and bool(name) == bool(pattern)
        and fnmatchcase(name, pattern)
    ]
    if not found:
        raise UserError(
            f"sequence.parallelise: {type(model).__name__} has no submodule {pattern!r}. "
            f"{suggest(pattern, filter(None, modules))}"
        )
    return found


def _argument_names(name: str, module: nn.Module, wanted: Mapping[str, int]) -> list[str]:
    """Return the names of the arguments of the module's `forward`, which must include those wanted."""
    names = list(inspect.signature(module.forward).parameters)
    for argument in wanted:
        if argument not in names:
            raise UserError(
                f"sequence.parallelise: the forward of {name or 'the model'} has no argument {argument!r}. "
                f"{suggest(argument, names)}"
            )
    return names


def _split_inputs(
    dims: dict[str, int], names: list[str], _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if _backend is None:
        return None
    positional, named = list(args), dict(kwargs)
    for name, dim in dims.items():
        if name in named:
            named[name] = _map_tensors(split, dim, named[name])
        elif (position := names.index(name)) < len(positional):
            positional[position] = _map_tensors(split, dim, positional[position])
    return tuple(positional), named


def _map_output(
    function: Callable[[Tensor, int], Tensor], dim: int, _module: nn.Module, _inputs: Any, output: Any
) -> Any:
    return None if _backend is None else _map_tensors(function, dim, output)


@torch.compiler.disable
def _map_tensors(function: Callable[[Tensor, int], Tensor], dim: int, value: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: function(tensor, dim), value)


def _self_attention(name: str, forward: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Run a self-attention module. This replaces its `forward`, so that a recomputation passes here too."""
    return forward(*args, **kwargs) if _backend is None else _with_exchange(name, forward, args, kwargs)


@torch.compiler.disable
def _with_exchange(name: str, forward: Callable[..., Result], args: Any, kwargs: dict[str, Any]) -> Result:
    """Call `forward` with `attention` in place of torch's, and refuse a module that never calls it."""
    has_attended = False

    def attend(*args: Any, **kwargs: Any) -> Tensor:
        nonlocal has_attended
        has_attended = True
        return attention(*args, **kwargs)

    with patched(F, scaled_dot_product_attention=attend):
        output = forward(*args, **kwargs)
    if not has_attended:
        raise UserError(
            f"{name} is listed under self_attention, but did not call F.scaled_dot_product_attention, so "
            "each rank would attend to its own tokens only. Choose the model's native attention backend, or "
            "call ds_train.sequence.attention in its code."
        )
    return output
