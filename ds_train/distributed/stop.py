"""Makes all ranks stop at the same place when any one of them is asked to."""

from pathlib import Path

from ds_train.distributed.ranks import Ranks
from ds_train.signals import STOP_REASONS, StopListener


class Stop:
    """Shares requests to stop between the ranks: a signal, the run folder's STOP file, or the time limit."""

    def __init__(self, listener: StopListener, ranks: Ranks, stop_file: Path) -> None:
        self.listener = listener
        self.ranks = ranks
        self.stop_file = stop_file if ranks.is_first else None
        self.time_limit: float | None = None
        """The seconds after which to stop. The loop sets it after its first step."""
        self.reason: str | None = None
        """Why the job stops, once the ranks have agreed that it does."""

    def requested_on_any_rank(self) -> bool:
        """Return whether any rank has been asked to stop. All ranks must call this, and all agree."""
        if self.reason is None:
            choices = (None, *STOP_REASONS)  # A reason travels as its index here, and the highest wins.
            local_reason = self.listener.reason(self.stop_file, self.time_limit)
            self.reason = choices[max(self.ranks.gather_ints(choices.index(local_reason)))]
        return self.reason is not None

    def acknowledge(self) -> None:
        """Remove the STOP file, so that running the same command again resumes the run."""
        if self.stop_file:
            self.stop_file.unlink(missing_ok=True)
