"""Keeps buffers that training updates, such as batch-norm statistics, independent of the layout."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ds_train.errors import UserError
from ds_train.storage.module_state import saved_buffers


class StepBuffers:
    """Every micro-batch starts from the step's values, and the step ends on the mean of their results."""

    def __init__(self, nets: Mapping[str, nn.Module], micro_batches: int) -> None:
        self.places = {
            f"{net}.{name}": (owner, own_name)
            for net, module in nets.items()
            for name, owner, own_name in saved_buffers(module)
        }
        self.micro_batches = micro_batches
        for buffer in self._current():  # DeepSpeed does this for parameters only. Any backend can send bytes.
            if buffer.numel():
                dist.broadcast(buffer.view(-1).view(torch.uint8), src=0)
        self.start: list[Tensor] = []
        self.totals = torch.empty(0)

    def _current(self) -> list[Tensor]:
        """Return the buffers, and complex ones as pairs of real numbers. A module may have rebound them."""
        buffers = [getattr(owner, name).detach() for owner, name in self.places.values()]
        return [torch.view_as_real(buffer) if buffer.is_complex() else buffer for buffer in buffers]

    def begin_step(self) -> None:
        if self.places:
            self.start = [buffer.clone() for buffer in self._current()]
            self.flat_start = self._flatten(self.start)
            self.totals = self.flat_start.new_zeros(2, len(self.flat_start))

    def end_micro_batch(self) -> None:
        if not self.places:
            return
        buffers = self._current()
        for name, buffer, start in zip(self.places, buffers, self.start, strict=True):
            if buffer.shape != start.shape:
                raise UserError(
                    f"The buffer {name} changed its shape in training, from {tuple(start.shape)} to "
                    f"{tuple(buffer.shape)}, so ranks cannot share it. If it is a cache, register it with "
                    "persistent=False."
                )
        values = self._flatten(buffers)
        self.totals += torch.stack([values, values != self.flat_start])
        torch._foreach_copy_(buffers, self.start)

    def apply_step(self) -> None:
        """Not called for a skipped step, which so leaves no trace."""
        if not self.places:
            return
        dist.all_reduce(self.totals)
        parts = self.totals.split([buffer.numel() for buffer in self.start], dim=1)
        for buffer, (total, changed) in zip(self._current(), parts, strict=True):
            mean = total.view(buffer.shape) / self.micro_batches
            if buffer.is_floating_point():
                # What nothing changed stays exact, where a mean of equal values might round.
                buffer.copy_(torch.where(changed.view(buffer.shape) > 0, mean, buffer.double()))
            else:
                buffer.copy_(buffer.long() + mean.round().long())

    def _flatten(self, buffers: list[Tensor]) -> Tensor:
        """Whole numbers count from the step's start, since fp64 cannot hold all those of int64."""
        return torch.cat(
            [
                (buffer if buffer.is_floating_point() else buffer.long() - start.long()).flatten().double()
                for buffer, start in zip(buffers, self.start, strict=True)
            ]
        )
