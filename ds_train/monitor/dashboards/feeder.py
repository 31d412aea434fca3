"""The process that follows metrics.jsonl, and hands each line with its previews to one dashboard."""

import fcntl
import importlib
import json
import select
import sys
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import av

from ds_train.monitor.history import Line, read_lines
from ds_train.monitor.preview_files import Preview, previews_at

SAYS = "> "
"""In front of a line that the user should see."""
POLL_SECONDS = 1.0


class Dashboard(Protocol):
    def write(self, line: Line, previews: list[Preview]) -> None: ...
    def close(self) -> None: ...


def feed(name: str, run: Path, first: int) -> None:
    (folder := run / name).mkdir(exist_ok=True)
    with (folder / ".next_step").open("a+", encoding="utf-8") as mark:
        with suppress(OSError):  # A crashed job's feeder may still be at work.
            fcntl.lockf(mark, fcntl.LOCK_EX)
        mark.seek(0)
        first = min(first, int(mark.read() or 0))
        config = json.loads((run / "config.json").read_bytes())
        dashboard: Dashboard = importlib.import_module(f"{__package__}.{name}_writer").Writer(
            folder, config, first
        )
        offset, ending, following = 0, False, first
        while not ending:
            ending = bool(select.select([sys.stdin], [], [], POLL_SECONDS)[0])
            for line, end in read_lines(run / "metrics.jsonl", offset):
                offset = end
                if line.step >= first:
                    _send(dashboard, line, run)
                    following = line.step + 1
        dashboard.close()
        mark.truncate(0)  # Only now is it delivered.
        print(following, file=mark)


def _send(dashboard: Dashboard, line: Line, run: Path) -> None:
    scored = any(not key.startswith(("train/", "perf/")) for key in line.metrics)
    try:
        dashboard.write(line, previews_at(run, line.step) if scored else [])
    except (OSError, ValueError, av.FFmpegError) as error:
        print(f"{SAYS}step {line.step} goes without its previews: {error}", flush=True)
        dashboard.write(line, [])


if __name__ == "__main__":
    feed(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
