"""Defines the errors that end the program with one message and no traceback, and helps to word them."""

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
    """One file cannot be read, and the work may go on without it. Raise it as `Unreadable(path, reason)`.

    The reason continues a sentence that starts with the path, as in "has no frames".
    """

    @property
    def reason(self) -> str:
        return str(self.args[1])

    def __str__(self) -> str:
        return f"{self.args[0]} {self.reason}."


class Interrupted(Exception):
    """All ranks have agreed to stop. Each raises this at the same point in its work."""


def run_command(command: Callable[[], int]) -> int:
    """Run a command and return its exit status. A `RunError` is printed without a traceback.

    Log messages go to standard error, so that what the command prints can be piped.
    """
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
        return 128 + signal.SIGINT  # A shell reports death by a signal like this.


@contextmanager
def resource_errors_explained(memory_advice: str = "") -> Iterator[None]:
    """Turn a full disk or a lack of memory into a `RunError`. `memory_advice` says how to need less."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        if _is_out_of_memory(error):
            detail = "".join(f" ({line.rstrip('.')})" for line in str(error).splitlines()[:1])
            advice = memory_advice or "Free some, or use a machine with more."
            raise RunError(f"The command ran out of memory{detail}. {advice}") from None
        if reason := _why_disk_is_full(error):
            raise RunError(
                f"{getattr(error, 'filename', None) or 'The output'} cannot be written: {reason}. Free some "
                "space or choose another disk, and run the command again."
            ) from None
        raise


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(text in str(error).lower() for text in NO_MEMORY_TEXTS)


def _why_disk_is_full(error: Exception) -> str | None:
    """Return the system's reason if the error means a full disk, and otherwise None.

    A library such as safetensors may have wrapped that reason in an error of its own.
    """
    if isinstance(error, OSError) and error.errno in DISK_IS_FULL:
        return os.strerror(error.errno)
    # inline_container.cc is the source file of torch's zip writer, which its error messages name.
    if "inline_container.cc" in str(error) and re.search("unexpected pos|failed writing", str(error)):
        return "torch.save failed, most likely for lack of space"  # torch drops the system's reason.
    reasons = map(os.strerror, DISK_IS_FULL)
    return next((reason for reason in reasons if reason in f"{error} {error.__context__}"), None)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to a misspelt word, or all choices if none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[near[0]]!r}?"
    return f"Choose from: {', '.join(sorted(by_lower.values()))}." if by_lower else "There are none."


def first_few(names: Sequence[str], shown: int = 4) -> str:
    """Join the first few names and count the rest, as in "a, b, c, d and 3 more"."""
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if names[shown:] else "")


def joined_with_or(values: Iterable[object]) -> str:
    """Join values as in "1, 2 or 4"."""
    *most, last = map(str, values)
    return f"{', '.join(most)} or {last}" if most else last
