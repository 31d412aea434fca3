"""Counts the signs that this process makes progress, so that `train.hang_timeout` spares slow work.

distributed/watchdog.py reads the count. Any code may add to it, also a user's data set or task.
"""

_beats = 0


def heartbeat() -> None:
    """Restart the hang timer of all ranks. Long work calls this as it goes, and it costs next to nothing."""
    global _beats
    _beats += 1


def heartbeat_count() -> int:
    """Return how often this process has called `heartbeat`."""
    return _beats
