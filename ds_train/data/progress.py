"""Shows how far work on many files has come."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")

LINE_EVERY_SECONDS = 10


def with_progress(items: Iterable[Item], total: int, doing: str) -> Iterator[Item]:
    """On standard error, whichever rank does the work: a bar in a terminal, else a line now and then."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    # Without a thread of its own to redraw it: the workers are forked meanwhile.
    with Progress(
        *columns, console=console, disable=not console.is_terminal, transient=True, auto_refresh=False
    ) as bar:
        row, shown = bar.add_task(doing, total=total), time.monotonic()
        for done, item in enumerate(items, 1):
            yield item
            is_due = time.monotonic() - shown > (0.2 if console.is_terminal else LINE_EVERY_SECONDS)
            bar.update(row, completed=done, refresh=is_due)
            if is_due:
                shown = time.monotonic()
                if not console.is_terminal:
                    console.print(f"{doing}: {done:,} of {total:,}")
