"""Makes all ranks stop at the same place when any one of them is asked to."""

from pathlib import Path

from ds_train.distributed.ranks import Ranks
from ds_train.signals import STOP_REASONS, StopListener


class Stop:
    def __init__(self, listener: StopListener, ranks: Ranks, stop_file: Path) -> None:
        self.listener = listener
        self.ranks = ranks
        self.stop_file = stop_file if ranks.is_first else None
        self.time_limit: float | None = None
        self.reason: str | None = None

    def requested_on_any_rank(self) -> bool:
        if self.reason is None:
            choices = (None, *STOP_REASONS)
            own = self.listener.reason(self.stop_file, self.time_limit)
            self.reason = choices[max(self.ranks.numbers(choices.index(own)))]
        return self.reason is not None

    def acknowledge(self) -> None:
        """Remove the STOP file, so that the same command goes on."""
        if self.stop_file:
            self.stop_file.unlink(missing_ok=True)
