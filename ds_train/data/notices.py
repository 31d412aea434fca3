"""Names files in a job's first lines, briefly and once, however many data sets meet them."""

import functools
import logging
from collections.abc import Sequence

log = logging.getLogger(__name__)

LINES_SHOWN = 20


def listed(heading: str, lines: Sequence[str]) -> str:
    """Join a heading and the first lines, and count the others."""
    more = len(lines) - LINES_SHOWN
    rest = [f"and {more} more, which `ds-train scan` lists."] * (more > 0)
    return "\n  ".join([heading, *lines[:LINES_SHOWN], *rest])


def warn_once(heading: str, lines: Sequence[str]) -> None:
    """Log the lines under their heading, unless there are none."""
    if lines:
        _warn(listed(heading, lines))


@functools.cache
def _warn(message: str) -> None:
    log.warning("%s", message)
