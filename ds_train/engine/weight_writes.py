"""Refuses a task that writes to a parameter, as in `weight.data.clamp_()`.

Such a write reaches only one rank's copy, or a gathered copy that ZeRO-3 throws away. It leaves no trace in
autograd, so a checksum of each weight is compared before and after some of the forward passes.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ds_train.engine import internals
from ds_train.errors import UserError, first_few
from ds_train.storage.module_state import as_stored

Result = TypeVar("Result")

EVERY = 100
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_audit_due(passes: int) -> bool:
    """Audit pass 0, 1, 2, 4, 8 and so on, and then each hundredth."""
    return passes % EVERY == 0 or (passes < EVERY and passes & (passes - 1) == 0)


class WriteAudit:
    def __init__(self, nets: Mapping[str, nn.Module], gathered_apart: Iterable[nn.Module]) -> None:
        """`gathered_apart` has the modules whose weights are whole only while they are called."""
        self.names: dict[Tensor, str] = {
            weight: name for net, module in nets.items() for name, weight in module.named_parameters(net)
        }
        self.modules = list(gathered_apart)
        self.open: list[dict[Tensor, Tensor]] = []
        self.changes: list[tuple[str, Tensor]] = []

    def run(self, work: Callable[[], Result]) -> Result:
        self.open, self.changes = [_checksums(self.names)], []
        with ExitStack() as hooks:
            for module in self.modules:  # Inside DeepSpeed's own hooks, which gather and release.
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(self._leave, prepend=True, always_call=True))
            result = work()
        self._leave()
        if written := list(dict.fromkeys(name for name, has_changed in self.changes if has_changed)):
            raise UserError(
                f"The task writes to the parameter {first_few(written)}, which the other ranks and checkpoints "
                "would miss. Make it a buffer or, to limit a trained weight, clamp a copy of it in forward."
            )
        return result

    @torch.compiler.disable
    def _enter(self, module: nn.Module, _inputs: Any) -> None:
        self.open.append(_checksums(internals.weights_gathered_for(module)))

    @torch.compiler.disable
    def _leave(self, *_: Any) -> None:
        before = self.open.pop()
        after = _checksums(weight for weight in before if self.open or internals.stays_whole(weight))
        self.changes += [(self.names[weight], after[weight] != before[weight]) for weight in after]


def _checksums(weights: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Sum the bits of those that are whole. The sums wrap around, and stay on the device."""
    sums = {}
    for weight in filter(internals.is_whole, weights):
        words = (values := as_stored(weight).flatten()).view(WORDS[values.element_size()])
        sums[weight] = words.sum(dtype=words.dtype)
    return sums
