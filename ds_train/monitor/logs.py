"""Sets up logging. The console gets our messages, and train.log also gets debug messages and DeepSpeed's."""

import io
import itertools
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

log = logging.getLogger("ds_train")  # It is the parent of all our modules' loggers.

RUN_FOLDER_PREFIX = "Run folder: "
"""Every job logs a line that starts with this, by which `is_run_log` recognises the file."""
_LOG_LINE_START = re.compile(rb"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} [A-Z]+ ")
"""It matches the time and the level that start a line, as in "2025-01-31 12:00:00,000 INFO"."""

_output_lock = threading.RLock()
"""A fork waits for this. Otherwise a loader worker could inherit a stream that another thread has locked."""
os.register_at_fork(
    before=_output_lock.acquire, after_in_parent=_output_lock.release, after_in_child=_output_lock.release
)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Discard all further output. rich would exit, but a job whose launcher has died must checkpoint."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


# Markup is off, so that brackets and colons in users' text are printed as they are.
console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Prints log records. Records from before train.log is open are kept, to be copied there."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.backlog: list[logging.LogRecord] | None = []

    def emit(self, record: logging.LogRecord) -> None:
        if self.backlog is not None:
            self.backlog.append(record)
        prefix, style = ("Warning: ", "yellow") if record.levelno >= logging.WARNING else ("", None)
        with _output_lock:
            console.print(prefix + record.getMessage(), style=style)


class _FileHandler(logging.FileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        with _output_lock:
            super().emit(record)


def escape_undecodable_output() -> None:
    """Let standard output print file names that are not valid text, as standard error already can."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def log_to_console(*, enabled: bool) -> None:
    """Replace the handlers of ds-train's logger with one that prints, or with none unless `enabled`.

    Only one rank should print.
    """
    escape_undecodable_output()
    logging.raiseExceptions = False  # A full disk is reported once, when the next checkpoint fails.
    log.setLevel(logging.DEBUG)
    log.handlers, log.propagate = [_ConsoleHandler() if enabled else logging.NullHandler()], False


def is_run_log(path: Path) -> bool:
    """Tell whether this file is the log of a training job, and not some file of the user's."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2**20)
    return bool(_LOG_LINE_START.match(start)) and f" INFO {RUN_FOLDER_PREFIX}".encode() in start


def _may_append_to(path: Path) -> bool:
    return not os.path.lexists(path) or not path.lstat().st_size or is_run_log(path)


@contextmanager
def log_to_file(preferred: Path) -> Iterator[None]:
    """Append to the run's log or, if the user has a file of that name, to train_2.log or the like."""
    numbered = (preferred.with_stem(f"{preferred.stem}_{number}") for number in itertools.count(2))
    path = next(filter(_may_append_to, itertools.chain([preferred], numbered)))
    if path != preferred:
        log.info("%s is not a run's log, so this job logs to %s.", preferred, path.name)
    handler = _FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for console_handler in log.handlers:
        if isinstance(console_handler, _ConsoleHandler):
            for record in console_handler.backlog or []:
                handler.handle(record)
            console_handler.backlog = None
    loggers = [log, logging.getLogger("DeepSpeed")]
    for logger in loggers:
        logger.addHandler(handler)
    yield  # There is no `finally`: after an error the handler stays, so that the error is logged too.
    for logger in loggers:
        logger.removeHandler(handler)
    handler.close()
