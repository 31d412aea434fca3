"""Keeps what modules return from `get_extra_state` independent of the layout."""

import base64
from collections.abc import Iterable

from torch import nn

from ds_train.distributed.ranks import Ranks
from ds_train.storage.module_state import extra_state_owners, from_bytes, to_bytes


class StepExtraState:
    """Every micro-batch starts from the step's state, and the step ends on the last one's that changed it."""

    def __init__(self, nets: Iterable[nn.Module], ranks: Ranks) -> None:
        self.owners = [owner for net in nets for owner in extra_state_owners(net).values()]
        self.ranks = ranks
        self.start: list[bytes] = []
        self.turn = 0
        self.changes: dict[int, tuple[int, str]] = {}
        """By the owner's number: this rank's last turn that changed its state, and that state."""

    def begin_step(self) -> None:
        self.start = [to_bytes(owner.get_extra_state()) for owner in self.owners]
        self.turn, self.changes = 0, {}

    def end_micro_batch(self) -> None:
        for number, (owner, start) in enumerate(zip(self.owners, self.start, strict=True)):
            if (state := to_bytes(owner.get_extra_state())) != start:
                self.changes[number] = self.turn, base64.b64encode(state).decode()
                owner.set_extra_state(from_bytes(start, self.ranks.device))
        self.turn += 1

    def apply_step(self) -> None:
        """Not called for a skipped step, which so leaves no trace."""
        if not self.owners:
            return
        changes = [
            (turn, rank, int(number), state)
            for rank, own in enumerate(self.ranks.gather(self.changes))
            for number, (turn, state) in own.items()
        ]
        for number, state in {number: state for _, _, number, state in sorted(changes)}.items():
            self.owners[number].set_extra_state(from_bytes(base64.b64decode(state), self.ranks.device))
