"""Keeps stages 0 to 2 exact when the ranks use different parameters in the same micro-batch, or none.

DeepSpeed pairs gradients across ranks by the order in which they appear, and mixes them up if that differs.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ds_train.distributed.ranks import Ranks


class _Touch(torch.autograd.Function):
    """Zero, with a zero gradient for every parameter. A gradient that is not finite stays so."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple((0 * gradient).to(parameter).expand_as(parameter) for parameter in ctx.parameters)


class BranchGuard:
    def __init__(self, trained: Iterable[nn.Parameter], stage: int, ranks: Ranks) -> None:
        self.numbers: dict[Tensor, int] = {parameter: number for number, parameter in enumerate(trained)}
        self.stage = stage
        self.ranks = ranks

    def train(self, forward: Callable[[], tuple[Tensor, bool]], backward: Callable[[Tensor], object]) -> None:
        """Run both passes of a micro-batch. `forward` gives the loss, and whether it is a constant."""
        if self.stage < 2 or self.ranks.size == 1:
            loss, is_constant = forward()
            backward(loss + _Touch.apply(*self.numbers) if is_constant else loss)
            return
        # Stage 2 reduces during the backward pass. Made before the forward pass, this node runs last, and
        # releases all gradients in one order. That costs overlap and memory, so it joins only where needed.
        touch = _Touch.apply(*self.numbers)
        loss, _ = forward()
        leaves = (getattr(node, "variable", None) for node in graph_of(loss) if not node.next_functions)
        used = tuple(self.numbers[leaf] for leaf in leaves if leaf in self.numbers)
        all_agree = len(set(self.ranks.numbers(hash(used)))) == 1
        backward(loss if all_agree and used else loss + touch)

    def fill_gradients(self) -> None:
        """Stages 0 and 1 reduce at the step, so zeros for the unused parameters put the ranks in line."""
        if self.stage < 2:
            for parameter in self.numbers:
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
