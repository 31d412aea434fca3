"""Keeps buffers that training updates, such as batch-norm statistics, independent of the layout."""

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn


def saved_buffers(module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The full name, owner and own name of each buffer in the state dict. The others are constants."""
    for prefix, owner in module.named_modules():
        for name, _ in owner.named_buffers(recurse=False):
            if name not in owner._non_persistent_buffers_set:
                yield f"{prefix}.{name}".lstrip("."), owner, name


class StepBuffers:
    """Every micro-batch starts from the step's values, and the step ends on the mean of their results."""

    def __init__(self, nets: Iterable[nn.Module], micro_batches: int) -> None:
        self.places = [(owner, name) for net in nets for _, owner, name in saved_buffers(net)]
        self.micro_batches = micro_batches
        for buffer in self._current():
            dist.broadcast(buffer, src=0)  # DeepSpeed does this for parameters only.
        self.start: list[Tensor] = []
        self.totals = torch.empty(0)

    def _current(self) -> list[Tensor]:
        return [getattr(owner, name).detach() for owner, name in self.places]  # A module may rebind them.

    def begin_step(self) -> None:
        if self.places:
            self.start = [buffer.clone() for buffer in self._current()]
            self.flat_start = _flatten(self.start)
            self.totals = self.flat_start.new_zeros(2, len(self.flat_start))

    def end_micro_batch(self) -> None:
        if self.places:
            values = _flatten(self._current())
            self.totals += torch.stack([values, values != self.flat_start])
            torch._foreach_copy_(self._current(), self.start)

    def apply_step(self) -> None:
        """Not called for a skipped step, which so leaves no trace."""
        if self.places:
            dist.all_reduce(self.totals)
            parts = self.totals.split([buffer.numel() for buffer in self.start], dim=1)
            for buffer, (total, changed) in zip(self._current(), parts, strict=True):
                mean = total.view(buffer.shape) / self.micro_batches
                mean = mean if buffer.is_floating_point() else mean.round()
                # What nothing changed stays exact, where a mean of equal values might round.
                buffer.copy_(torch.where(changed.view(buffer.shape) > 0, mean.to(buffer.dtype), buffer))


def _flatten(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.flatten().double() for buffer in buffers])
