"""Networks whose ranks use different parameters in the same micro-batch.

DeepSpeed pairs gradients across ranks by the order in which they appear, and mixes them up if that differs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ds_train.engine.ranks import Ranks
from ds_train.errors import UserError, some


class _Touch(torch.autograd.Function):
    """Zero, with a zero gradient for every parameter."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.zeros_like, ctx.parameters))


class BranchGuard:
    """Makes such a network exact at stages 0 to 2, and refuses it at stage 3 unless the branch is marked."""

    def __init__(
        self, trained: dict[str, nn.Parameter], whole: list[nn.Module], stage: int, ranks: Ranks
    ) -> None:
        inside = {parameter for block in whole for parameter in block.parameters()}
        self.names = [name for name, parameter in trained.items() if parameter not in inside]
        self.numbers: dict[Tensor, int] = {trained[name]: number for number, name in enumerate(self.names)}
        self.stage = stage
        self.ranks = ranks

    def guarded(self, forward: Callable[[], Tensor]) -> Tensor:
        """The loss, in a form whose backward pass is safe. Stages 2 and 3 reduce during that pass."""
        if self.stage < 2 or self.ranks.size == 1:
            return forward()
        # Made before the forward pass, it runs last in backward, and releases all gradients in one order.
        # That costs stage 2 its overlap and memory saving, so it joins the loss only where ranks differ.
        touch = _Touch.apply(*self.numbers) if self.stage == 2 else None
        loss = forward()
        used = self._used(loss)
        if len(set(self.ranks.numbers(hash(tuple(used))))) == 1:
            return loss
        if touch is not None:
            return loss + touch
        sets = [set(each) for each in self.ranks.gather(used)]
        differing = [self.names[number] for number in sorted(set.union(*sets) - set.intersection(*sets))]
        raise UserError(
            f"The ranks took different branches of the network ({some(differing) or 'in order'}), "
            "which ZeRO-3 cannot train. Set `data_dependent = True` on the module that chooses, or use "
            "engine.zero_stage=2."
        )

    def fill_gradients(self) -> None:
        """Stages 0 and 1 reduce at the step, so zeros for the unused parameters put the ranks in line."""
        if self.stage < 2:
            for parameter in self.numbers:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)

    def _used(self, loss: Tensor) -> list[int]:
        used, seen, pending = [], set(), [loss.grad_fn]
        while pending:
            if (node := pending.pop()) is None or node in seen:
                continue
            seen.add(node)
            if edges := node.next_functions:
                pending += [following for following, _ in edges]
            elif (leaf := getattr(node, "variable", None)) in self.numbers:
                used.append(self.numbers[leaf])
        return used
