"""Failures that end the program with one message and no traceback."""

import difflib
import errno
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# torch, oneDNN and C++ report a failed allocation as a RuntimeError, which only its text tells apart.
NO_MEMORY_TEXTS = (
    "can't allocate memory",
    "cannot allocate memory",
    "not enough memory",
    "out of memory",
    "bad_alloc",
)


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


def run_command(command: Callable[[], int]) -> int:
    """Run a command with its messages on standard error, so that what it prints can be piped."""
    logger = logging.getLogger("ds_train")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    try:
        with resource_errors_explained():
            return command()
    except RunError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


@contextmanager
def resource_errors_explained(less_memory: str = "") -> Iterator[None]:
    """Turn a full disk or a lack of memory into a `RunError`. `less_memory` says how to need less."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        if _lacks_memory(error):
            detail = "".join(f" ({line.rstrip('.')})" for line in str(error).splitlines()[:1])
            advice = less_memory or "Free some, or use a machine with more."
            raise RunError(f"The command ran out of memory{detail}. {advice}") from None
        if reason := _why_disk_is_full(error):
            raise RunError(
                f"{getattr(error, 'filename', None) or 'The output'} cannot be written: {reason}. Free some "
                "space or choose another disk, and run the command again."
            ) from None
        raise


def _lacks_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(text in str(error).lower() for text in NO_MEMORY_TEXTS)


def _why_disk_is_full(error: Exception) -> str | None:
    """Find the system's reason, also where a library such as safetensors has wrapped it in its own error."""
    reasons = [os.strerror(number) for number in DISK_IS_FULL]
    if isinstance(error, OSError) and error.errno in DISK_IS_FULL:
        return os.strerror(error.errno)
    if "inline_container.cc" in str(error) and re.search("unexpected pos|failed writing", str(error)):
        return "torch.save failed, most likely for lack of space"  # It drops the system's reason.
    return next((reason for reason in reasons if reason in f"{error} {error.__context__}"), None)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice or, if none is near, all of them."""
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[near[0]]!r}?"
    return f"Choose from: {', '.join(sorted(by_lower.values()))}." if by_lower else "There are none."


def first_few(names: Sequence[str], shown: int = 4) -> str:
    """Join the first names, and count the others."""
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if names[shown:] else "")


def joined_with_or(values: Iterable[object]) -> str:
    """Join values as in "1, 2 or 4"."""
    *most, last = map(str, values)
    return f"{', '.join(most)} or {last}" if most else last
