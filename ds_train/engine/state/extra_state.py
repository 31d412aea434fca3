"""Makes the modules' extra state come out the same on any number of ranks.

Extra state is what a module returns from `get_extra_state`: any value beside its parameters and buffers that
belongs in a checkpoint. If micro-batches changed it one after another, the result would depend on which of
them ran on the same rank.
"""

import base64
from collections.abc import Iterable

from torch import nn

from ds_train.distributed.ranks import Ranks
from ds_train.storage.module_state import extra_state_owners, from_bytes, to_bytes


class StepExtraState:
    """Resets extra state after each micro-batch, and ends the step on the last change that one made."""

    def __init__(self, nets: Iterable[nn.Module], ranks: Ranks) -> None:
        self.owners = [owner for net in nets for owner in extra_state_owners(net).values()]
        self.ranks = ranks
        self.initial: list[bytes] = []
        self.micro_batch = 0
        self.changes: dict[int, tuple[int, str]] = {}
        """For each owner's index: this rank's last micro-batch that changed its state, and that state in
        base64, since it travels as JSON."""

    def begin_step(self) -> None:
        """Remember the state from which each of this step's micro-batches starts."""
        self.initial = [to_bytes(owner.get_extra_state()) for owner in self.owners]
        self.micro_batch, self.changes = 0, {}

    def end_micro_batch(self) -> None:
        """Record what the micro-batch changed, and put the step's initial state back."""
        for number, (owner, initial) in enumerate(zip(self.owners, self.initial, strict=True)):
            if (state := to_bytes(owner.get_extra_state())) != initial:
                self.changes[number] = self.micro_batch, base64.b64encode(state).decode()
                owner.set_extra_state(from_bytes(initial, self.ranks.device))
        self.micro_batch += 1

    def apply_step(self) -> None:
        """Give every module the last change that the step made to it on any rank. All ranks must call this.

        It is not called for a skipped step, which therefore leaves no trace.
        """
        if not self.owners:
            return
        changes = [
            (micro_batch, rank, int(number), state)
            for rank, rank_changes in enumerate(self.ranks.gather(self.changes))
            for number, (micro_batch, state) in rank_changes.items()
        ]
        latest = {number: state for _, _, number, state in sorted(changes)}
        for number, state in latest.items():
            self.owners[number].set_extra_state(from_bytes(base64.b64decode(state), self.ranks.device))
