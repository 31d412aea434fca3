"""Notices when this process is asked to stop: by a signal, a file, a time limit or a dead launcher.

distributed/stop.py makes all ranks act on that together. This module imports no torch, so that it can listen
from the very start.
"""

import atexit
import ctypes
import io
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
STOP_REASONS = (
    *(number.name for number in STOP_SIGNALS),
    "the STOP file",
    "train.time_limit",
    "the end of the launcher",
)
REQUEUE_STATUS = os.EX_TEMPFAIL
"""The status with which a job asks for a requeue."""
RESTARTED = "DS_TRAIN_RESTARTED"
"""A launcher sets this variable on a restart, to the seconds of `train.time_limit` that are used up.

torchrun does not, so its ranks set it themselves, with `StopListener.note_restart`.
"""
ECHO_SECONDS = 1
"""A second Ctrl-C within this time is only the launcher passing on the first."""
PR_SET_PDEATHSIG = 1
LAUNCHERS = {
    "deepspeed",
    "deepspeed.launcher.launch",
    "deepspeed.launcher.runner",
    "ds",
    "ds-train",
    "ds_train.launch.remote",
    "torch.distributed.run",
    "torchrun",
}


def on_stop_signals(react: Callable[[int], None]) -> None:
    """Call `react` with the number of each stop signal that this process gets."""
    _ignore_closed_terminal()
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As `nohup` asks.
            signal.signal(number, lambda received, _: react(received))
            # Python drops its handlers well before it has unloaded torch. A request that a launcher relays
            # late would then kill a process that has already obeyed it, and its job would count as failed.
            atexit.register(signal.signal, number, signal.SIG_IGN)


class StopListener:
    """Remembers a request to stop until the training loop asks for it."""

    def __init__(self) -> None:
        self.spent = float(os.getenv(RESTARTED, 0))
        self.started = time.monotonic() - self.spent
        self.signal: str | None = None
        self.launchers = _launchers()
        on_stop_signals(self._note)

    def note_restart(self) -> None:
        """Do for torchrun what other launchers do: set `RESTARTED`, and count time from its own start."""
        process = psutil.Process()
        torchrun = self.launchers[-1] if self.launchers else process.parent()
        earlier_attempts = process.create_time() - torchrun.create_time()
        self.spent, self.started = self.spent + earlier_attempts, self.started - earlier_attempts
        os.environ[RESTARTED] = str(self.spent)

    def _note(self, number: int) -> None:
        self.signal = signal.Signals(number).name
        if number == signal.SIGINT:
            # A second Ctrl-C means "now". One that follows at once is only the launcher's echo. This handler
            # may run a long backward pass too late to tell them apart, so a timer restores the default.
            # It calls libc, where that is NULL, since Python lets only the main thread set handlers.
            timer = threading.Timer(ECHO_SECONDS, ctypes.CDLL(None).signal, (number, None))
            timer.daemon = True
            timer.start()

    def reason(self, stop_file: Path | None, time_limit: float | None) -> str | None:
        """Return one of `STOP_REASONS` if this process should stop, and else None."""
        if self.signal:
            return self.signal
        if stop_file is not None and stop_file.exists():
            return "the STOP file"
        if time_limit is not None and time.monotonic() - self.started >= time_limit:
            return "train.time_limit"
        return None if all(map(_is_alive, self.launchers)) else "the end of the launcher"


def die_with_parent(_worker: int = 0) -> None:
    """Have the kernel kill this process when its parent dies. It also serves as a `worker_init_fn`."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _launchers() -> list[psutil.Process]:
    """List the launchers above this process. `deepspeed` has two, and a killed one leaves ranks running."""
    launchers = []
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            if not any(Path(word).name in LAUNCHERS for word in ancestor.cmdline()[:5]):
                break
            launchers.append(ancestor)
    return launchers


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class _LastingOutput(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _ignore_closed_terminal() -> None:
    """Drop output that cannot be written, since a terminal closes before its SIGHUP comes, if one does."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        is_own = stream is not None and stream is getattr(sys, f"__{name}__")
        # Not `isatty`: a restarted rank may inherit a terminal that has closed, which denies being one.
        if is_own and stat.S_ISCHR(os.fstat(stream.fileno()).st_mode):
            ignore_failed_writes(name)


def ignore_failed_writes(name: str) -> None:
    """Make `sys.stdout` or `sys.stderr`, by its name, drop what it cannot write instead of raising."""
    stream = getattr(sys, name)
    stream.flush()
    lasting = io.BufferedWriter(_LastingOutput(stream.fileno(), "w", closefd=False))
    setattr(sys, name, io.TextIOWrapper(lasting, stream.encoding, stream.errors, line_buffering=True))
