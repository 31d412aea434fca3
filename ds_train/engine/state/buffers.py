"""Makes buffers that training updates, such as batch-norm statistics, the same on any number of ranks.

DeepSpeed never synchronises buffers. And if micro-batches updated them one after another, the result would
depend on which of them ran on the same rank.
"""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ds_train.errors import UserError
from ds_train.storage.module_state import saved_buffers


class StepBuffers:
    """Resets the buffers after each micro-batch, and ends the step on the mean of their results."""

    def __init__(self, nets: Mapping[str, nn.Module], micro_batches: int) -> None:
        """Give all ranks rank 0's buffers. `micro_batches` sums those that each rank runs in a step."""
        self.locations = {
            f"{net}.{name}": (owner, attribute)
            for net, module in nets.items()
            for name, owner, attribute in saved_buffers(module)
        }
        self.micro_batches = micro_batches
        # DeepSpeed broadcasts only parameters. The buffers go as bytes, which any backend can send.
        for buffer in self._current():
            if buffer.numel():
                dist.broadcast(buffer.view(-1).view(torch.uint8), src=0)
        self.initial: list[Tensor] = []
        self.totals = torch.empty(0)
        """(2, elements): the sum of each element over the micro-batches, and how many of them changed it."""

    def _current(self) -> list[Tensor]:
        """Return the buffers, with complex ones as pairs of real numbers.

        They are looked up each time, since a module may have assigned new tensors to them.
        """
        buffers = [getattr(owner, name).detach() for owner, name in self.locations.values()]
        return [torch.view_as_real(buffer) if buffer.is_complex() else buffer for buffer in buffers]

    def begin_step(self) -> None:
        """Remember the values from which each of this step's micro-batches starts."""
        if self.locations:
            self.initial = [buffer.clone() for buffer in self._current()]
            self.flat_initial = self._flatten(self.initial)
            self.totals = self.flat_initial.new_zeros(2, len(self.flat_initial))

    def end_micro_batch(self) -> None:
        """Add the buffers' values to the totals, and put the step's initial values back."""
        if not self.locations:
            return
        buffers = self._current()
        for name, buffer, initial in zip(self.locations, buffers, self.initial, strict=True):
            if buffer.shape != initial.shape:
                raise UserError(
                    f"The buffer {name} changed its shape in training, from {tuple(initial.shape)} to "
                    f"{tuple(buffer.shape)}, so ranks cannot share it. If it is a cache, register it with "
                    "persistent=False."
                )
        values = self._flatten(buffers)
        self.totals += torch.stack([values, values != self.flat_initial])
        torch._foreach_copy_(buffers, self.initial)

    def apply_step(self) -> None:
        """Set each buffer to its mean over the micro-batches of all ranks. All ranks must call this.

        It is not called for a skipped step, which therefore leaves no trace.
        """
        if not self.locations:
            return
        dist.all_reduce(self.totals)
        parts = self.totals.split([buffer.numel() for buffer in self.initial], dim=1)
        for buffer, (total, changed) in zip(self._current(), parts, strict=True):
            mean = total.view(buffer.shape) / self.micro_batches
            if buffer.is_floating_point():
                # An unchanged element keeps its exact value, which a mean of equal values might round.
                buffer.copy_(torch.where(changed.view(buffer.shape) > 0, mean, buffer.double()))
            else:
                buffer.copy_(buffer.long() + mean.round().long())

    def _flatten(self, buffers: list[Tensor]) -> Tensor:
        """Concatenate the buffers as one fp64 vector.

        An integer buffer gives its change since the step began, because fp64 cannot hold every int64.
        """
        values = [
            buffer if buffer.is_floating_point() else buffer.long() - initial.long()
            for buffer, initial in zip(buffers, self.initial, strict=True)
        ]
        return torch.cat([value.flatten().double() for value in values])
