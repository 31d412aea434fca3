"""Counts the signs that this process makes progress, so that `train.hang_timeout` spares slow work.

distributed/watchdog.py reads the count. Any code may add to it, also a user's data set or task.
"""

import mmap

_beats = memoryview(bytearray(8)).cast("Q")


def heartbeat() -> None:
    """Restart the hang timer of all ranks. Long work calls this as it goes, and it costs next to nothing."""
    _beats[0] += 1


def heartbeat_count() -> int:
    """Return a number that changes whenever `heartbeat` is called."""
    return _beats[0]


def count_in_forked_workers() -> None:
    """Move the count to memory that the processes which are forked from here on share with this one."""
    global _beats
    before, _beats = _beats[0], memoryview(mmap.mmap(-1, 8)).cast("Q")
    _beats[0] = before
