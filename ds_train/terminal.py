"""Output to a terminal that may be closed at any time."""

import io
import os
import stat
import sys
from typing import Any


class _Terminal(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def outlive_terminal() -> None:
    """Writes fail from the moment that it closes. SIGHUP comes later, and to a disowned job never."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        is_own = stream is not None and stream is getattr(sys, f"__{name}__")
        # Not `isatty`: a restarted rank may inherit a terminal that has closed, which denies being one.
        if is_own and stat.S_ISCHR(os.fstat(stream.fileno()).st_mode):
            stream.flush()
            lasting = io.BufferedWriter(_Terminal(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(lasting, stream.encoding, stream.errors, line_buffering=True))
