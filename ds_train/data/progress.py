"""Shows the progress of work on many files."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ds_train.heartbeat import heartbeat

Item = TypeVar("Item")

LINE_EVERY_SECONDS = 10
BAR_EVERY_SECONDS = 0.2


def with_progress(items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    """Yield `items`, and show the progress on standard error, whichever rank does the work.

    A terminal gets a bar. Anything else, such as a log file, gets a line every `LINE_EVERY_SECONDS`. Each
    item counts as progress for `train.hang_timeout`.
    """
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    title = TextColumn("{task.description}", markup=False)
    columns = title, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    interval = BAR_EVERY_SECONDS if console.is_terminal else LINE_EVERY_SECONDS
    # Automatic refresh is off because it starts a thread, and workers are forked while the bar is shown.
    with Progress(
        *columns, console=console, disable=not console.is_terminal, transient=True, auto_refresh=False
    ) as bar:
        row, last_shown = bar.add_task(description, total=total), time.monotonic()
        for done, item in enumerate(items, 1):
            heartbeat()
            yield item
            is_due = time.monotonic() - last_shown > interval
            bar.update(row, completed=done, refresh=is_due)
            if is_due:
                last_shown = time.monotonic()
                if not console.is_terminal:
                    console.print(f"{description}: {done:,} of {total:,}")
