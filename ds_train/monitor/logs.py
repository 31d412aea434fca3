"""Where messages go. The console gets ours; train.log also gets details and DeepSpeed's."""

import io
import itertools
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

RUN_FOLDER = "Run folder: "
"""Every job's log says this early on."""
_OUR_LINE = re.compile(rb"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} [A-Z]+ ")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit, but a job whose launcher has died must still save."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)  # Users' text stays text.


class _ToConsole(logging.Handler):
    """Keeps what it has shown until the run has a folder, so that train.log misses nothing."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.early: list[logging.LogRecord] | None = []

    def emit(self, record: logging.LogRecord) -> None:
        if self.early is not None:
            self.early.append(record)
        warning = record.levelno >= logging.WARNING
        console.print(f"{'Warning: ' * warning}{record.getMessage()}", style="yellow" if warning else None)


def print_any_file_name() -> None:
    """Not every name is valid text. Standard error copes with that by itself."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def log_to_console(*, speaking: bool) -> None:
    """Only one rank is speaking."""
    logger = logging.getLogger("ds_train")
    print_any_file_name()
    logging.raiseExceptions = False  # A full disk is reported once, by the save that it stops.
    logger.setLevel(logging.DEBUG)
    logger.handlers, logger.propagate = [_ToConsole() if speaking else logging.NullHandler()], False


def is_run_log(path: Path) -> bool:
    """Tell whether a job began this file."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2**20)
    return bool(_OUR_LINE.match(start)) and f" INFO {RUN_FOLDER}".encode() in start


def _may_append_to(path: Path) -> bool:
    return not os.path.lexists(path) or not path.lstat().st_size or is_run_log(path)


@contextmanager
def log_to_file(usual: Path) -> Iterator[None]:
    """Append to the run's log or, if the user has a file of that name, to train_2.log or the like."""
    numbered = (usual.with_stem(f"{usual.stem}_{number}") for number in itertools.count(2))
    path = next(filter(_may_append_to, itertools.chain([usual], numbered)))
    if path != usual:
        logging.getLogger("ds_train").info("%s is not a run's log, so this job's is %s.", usual, path.name)
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    loggers = [logging.getLogger("ds_train"), logging.getLogger("DeepSpeed")]
    for shown in loggers[0].handlers:
        if isinstance(shown, _ToConsole):
            for record in shown.early or []:
                handler.handle(record)
            shown.early = None
    for logger in loggers:
        logger.addHandler(handler)
    yield  # After an error the handler stays, to record it.
    for logger in loggers:
        logger.removeHandler(handler)
    handler.close()
