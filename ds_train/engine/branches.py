"""Keeps ZeRO stages 0 to 2 exact when the ranks use different parameters in a micro-batch, or none.

That happens when a model or its loss branches on the data. DeepSpeed pairs gradients across ranks by the
order in which they appear, and mixes them up if that order differs. The cure is to give every parameter a
gradient, which is zero where it was unused. zero3/lockstep.py does this job at stage 3.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ds_train.distributed.ranks import Ranks


class _ZeroGradients(torch.autograd.Function):
    """A scalar zero that depends on every parameter, and so gives each a gradient of zero.

    If the incoming gradient is not finite, neither are these zeros, so a bad step is still skipped.
    """

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple((0 * gradient).to(parameter).expand_as(parameter) for parameter in ctx.parameters)


class BranchGuard:
    """Makes all ranks reduce the same gradients in the same order, whichever parameters each has used."""

    def __init__(self, trained: Iterable[nn.Parameter], stage: int, ranks: Ranks) -> None:
        self.indices: dict[Tensor, int] = {parameter: index for index, parameter in enumerate(trained)}
        self.stage = stage
        self.ranks = ranks

    def train(self, forward: Callable[[], tuple[Tensor, bool]], backward: Callable[[Tensor], object]) -> None:
        """Run the forward and backward pass of a micro-batch. All ranks must call this.

        `forward` returns the loss, and whether it is a constant.
        """
        if self.stage < 2 or self.ranks.size == 1:
            loss, is_constant = forward()
            backward(loss + _ZeroGradients.apply(*self.indices) if is_constant else loss)
            return
        # Stage 2 reduces each gradient as soon as it is complete. This node is made before the forward pass,
        # so it runs last in the backward pass, and completes all gradients in one order. That costs memory
        # and the overlap of communication, so it is added to the loss only where it is needed.
        zero = _ZeroGradients.apply(*self.indices)
        loss, _ = forward()
        leaves = (getattr(node, "variable", None) for node in graph_of(loss) if not node.next_functions)
        used = tuple(self.indices[leaf] for leaf in leaves if leaf in self.indices)
        all_agree = len(set(self.ranks.gather_ints(hash(used)))) == 1
        backward(loss if all_agree and used else loss + zero)

    def fill_gradients(self) -> None:
        """Give unused parameters a zero gradient at stages 0 and 1, which reduce only at the step."""
        if self.stage < 2:
            for parameter in self.indices:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)


def graph_of(loss: Tensor) -> Iterator[Node]:
    """Yield each node of the backward pass once, in an order that depends on the graph alone."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield node
