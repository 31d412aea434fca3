"""Logs warnings that list files. A warning is kept short, and appears once for all data sets."""

import functools
import logging
from collections.abc import Sequence

log = logging.getLogger(__name__)

LINES_SHOWN = 20


def listed(heading: str, lines: Sequence[str]) -> str:
    """Join a heading and the first `LINES_SHOWN` lines into a message that counts the remaining lines."""
    message = "\n  ".join([heading, *lines[:LINES_SHOWN]])
    if len(lines) > LINES_SHOWN:
        message += f"\n  and {len(lines) - LINES_SHOWN} more, which `ds-train scan` lists."
    return message


def warn_once(heading: str, lines: Sequence[str]) -> None:
    """Log the lines under their heading, unless there are none or this message was already logged."""
    if lines:
        _warn_unless_repeated(listed(heading, lines))


@functools.cache
def _warn_unless_repeated(message: str) -> None:
    log.warning("%s", message)
