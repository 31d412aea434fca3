"""Failures that end the program with one message and no traceback."""

import difflib
import logging
import signal
import sys
from collections.abc import Callable, Iterable, Sequence


class RunError(Exception):
    """The run cannot go on, for a reason that the message explains in full."""

    exit_status = 1


class UserError(RunError):
    """A mistake in a config, a command or a file. The message names the cause and the fix."""

    exit_status = 2


class Unreadable(UserError):
    """`Unreadable(path, reason)`: one file is at fault, and the work may go on without it."""

    @property
    def reason(self) -> str:
        return str(self.args[1])

    def __str__(self) -> str:
        return f"{self.args[0]} {self.reason}."


class Interrupted(Exception):
    """All ranks have agreed to stop, and leave what they are doing at the same place."""


def explained(command: Callable[[], int]) -> int:
    """Run a command with its messages on standard error, so that what it prints can be piped."""
    logger = logging.getLogger("ds_train")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    try:
        return command()
    except RunError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice or, if none is near, all of them."""
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[near[0]]!r}?"
    return f"Choose from: {', '.join(sorted(by_lower.values()))}." if by_lower else "There are none."


def some(names: Sequence[str], shown: int = 4) -> str:
    """Join the first names, and count the others."""
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if names[shown:] else "")


def either(values: Iterable[object]) -> str:
    """Join values as in "1, 2 or 4"."""
    *most, last = map(str, values)
    return f"{', '.join(most)} or {last}" if most else last
