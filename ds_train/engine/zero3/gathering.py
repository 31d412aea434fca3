"""Keeps weights gathered where ZeRO-3's own hooks would release them too soon.

Those hooks gather a module's weights when the backward pass reaches the tensors that it returned, once for
each call. So they miss a module that returns a dataclass or a distribution, and the second backward pass of
a gradient penalty. The weights of such a module stay gathered until its micro-batch is over.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ds_train.engine import internals
from ds_train.errors import UserError


class _Boxed(list[Any]):
    """A module's output on its way through DeepSpeed's hooks, which fail on what has no `__dict__`."""


class Gathering:
    """Make it before the network's engine starts, and call `attach` afterwards."""

    def __init__(self, net: str, module: nn.Module, whole: list[nn.Module]) -> None:
        """`whole` has the blocks that are gathered and reduced as one."""
        self.module, self.whole = module, whole
        self.names = dict(_hooked_modules(net, module, set(whole)))
        self.weight_names: dict[Tensor, str] = {weight: name for name, weight in module.named_parameters(net)}
        self.held: set[nn.Module] = set()
        self.deferred: set[Tensor] = set()
        """Weights whose gradients are reduced after the backward pass, and not during it."""
        self.called: set[nn.Module] = set()
        self.in_backward: set[nn.Module] = set()
        """The modules that a backward pass has entered, and not left."""
        self.in_forward = False
        self.before_gather: Callable[[str, bool], None] = lambda what, is_call: None
        warnings.filterwarnings("ignore", "For backward hooks to be called")
        for block in whole:
            set_z3_leaf_module(block, True)
            block.register_forward_pre_hook(_inputs_need_gradients)
            block.register_forward_hook(self._check_whole_block)
        for part in self.names:
            part.register_forward_pre_hook(self._announce, prepend=True)
            part.register_forward_hook(self._box)

    def attach(self, engine: Any) -> None:
        self.engine = engine
        for part in self.names:
            part.register_forward_hook(_unbox)
        internals.intercept_hooks(engine, self._before_backward, self._may_release)
        if self.whole:
            internals.filter_block_hooks(engine, self._reduces_on_leaving)
        for weight, name in self.weight_names.items():
            internals.before_lone_gather(weight, functools.partial(self._announce_read, name))

    def hold(self, module: nn.Module) -> None:
        if module not in self.held:
            self.held.add(module)
            internals.pin(internals.weights_gathered_for(module))

    def hold_all(self) -> None:
        """From here on the passes need no collective, so the ranks may go different ways."""
        internals.forget_trace(self.engine)
        internals.gather_now(self.weight_names)
        for module in self.names:
            self.hold(module)
        self._defer(self.weight_names)

    def hold_block(self, block: nn.Module) -> None:
        """DeepSpeed reduces a whole block's gradients from a hook that does not fire once for this block."""
        self.hold(block)
        self._defer(block.parameters())

    def release(self, missing_gradient: Tensor | None = None) -> None:
        """End a micro-batch. `missing_gradient` fills the gradients that its backward pass left out."""
        if self.deferred:
            internals.reduce_deferred(
                self.engine,
                [weight for weight in self.weight_names if weight in self.deferred],
                missing_gradient,
            )
        if self.held:
            internals.unpin(self.engine, self.held)
        for collection in (self.held, self.deferred, self.called, self.in_backward):
            collection.clear()

    def _defer(self, weights: Iterable[Tensor]) -> None:
        trained = [weight for weight in weights if weight.requires_grad]
        self.deferred.update(trained)
        internals.defer_reduction(trained)

    @torch.compiler.disable
    def _announce(self, module: nn.Module, _inputs: Any) -> None:
        if any(layer.key().name != "Vmap" for layer in torch._C._functorch.get_interpreter_stack() or ()):
            raise UserError(
                f"{self.names[module]} is called in a gradient of torch.func, which ZeRO-3 cannot follow. "
                "Use torch.autograd.grad with create_graph=True, or engine.zero_stage=2."
            )
        self.before_gather(self.names[module], True)

    def _announce_read(self, weight: str) -> None:
        self.before_gather(weight, False)

    @torch.compiler.disable
    def _box(self, module: nn.Module, _inputs: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return None
        if not _is_transparent(output):
            self.hold(module)
        return None if output is None or isinstance(output, tuple | list | dict) else _Boxed([output])

    def _may_release(self, module: nn.Module, after_backward: bool) -> bool:
        if after_backward:
            self.in_backward.discard(module)
            return module not in self.held
        # A checkpoint may run a module again in the middle of that module's own backward pass.
        return module not in self.in_backward or torch._C._current_graph_task_id() == -1

    def _before_backward(self, module: nn.Module) -> None:
        self.in_backward.add(module)
        if not self.in_forward:
            return
        self.before_gather(f"the gradient of {self.names.get(module, 'the loss')}", False)
        if torch._C._autograd._get_current_graph_task_keep_graph():
            # The loss takes a gradient and keeps the graph, so the loop's own backward pass comes here again.
            (self.hold_block if module in self.whole else self.hold)(module)

    def _reduces_on_leaving(self, block: nn.Module) -> bool:
        """Only the loop's own backward pass does, and only for the network that it trains."""
        return not self.in_forward and any(weight.requires_grad for weight in block.parameters())

    @torch.compiler.disable
    def _check_whole_block(self, block: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if not (self.in_forward and torch.is_grad_enabled()):
            return
        outputs = output if type(output) is tuple else (output,)
        if (
            block in self.called
            or not any(isinstance(value, Tensor) and value.requires_grad for value in inputs)
            or not all(value is None or isinstance(value, Tensor) for value in outputs)
        ):
            self.hold_block(block)
        self.called.add(block)


def _hooked_modules(name: str, module: nn.Module, whole: set[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    yield module, name
    for child_name, child in () if module in whole else module.named_children():
        yield from _hooked_modules(f"{name}.{child_name}", child, whole)


def _is_transparent(value: Any) -> bool:
    """Whether DeepSpeed finds every tensor in it."""
    if isinstance(value, tuple | list | dict):
        return all(map(_is_transparent, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, Tensor | int | float | str)


@torch.compiler.disable
def _unbox(_module: nn.Module, _inputs: Any, output: Any) -> Any:
    return output[0] if isinstance(output, _Boxed) else None


def _inputs_need_gradients(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """ZeRO-3 collects a whole block's gradients when its inputs get theirs, and too early if none does."""
    if not torch.is_grad_enabled() or not any(weight.requires_grad for weight in block.parameters()):
        return inputs

    def needing(tensor: Tensor) -> Tensor:
        return (
            tensor.detach().requires_grad_()
            if tensor.is_floating_point() and not tensor.requires_grad
            else tensor
        )

    return tree_map_only(Tensor, needing, inputs)
