"""Follows a run's metrics.jsonl in its own process, and sends each line and its previews to a dashboard.

feeding.py starts it as `python -m ... NAME RUN FIRST_STEP`. It finishes when its standard input gets a line
or is closed.
"""

import fcntl
import importlib
import json
import select
import sys
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import av

from ds_train.monitor.history import MetricsLine, read_lines
from ds_train.monitor.preview_files import Preview, previews_at
from ds_train.signals import ignore_failed_writes

USER_MESSAGE_PREFIX = "> "
"""A line of the feeder's output that starts with this is shown to the user. Other lines are only logged."""
POLL_SECONDS = 1.0


class Dashboard(Protocol):
    """What the `Writer` class in each <name>_writer.py provides."""

    def write(self, line: MetricsLine, previews: list[Preview]) -> None: ...
    def close(self, *, job_failed: bool) -> None:
        """Deliver all that was written. `job_failed` says that the job has crashed or was killed."""


def feed(name: str, run: Path, first_step: int) -> None:
    """Send the lines from `first_step` on to the dashboard `name`, and any earlier ones that it lacks.

    The file .next_step in the dashboard's folder records the first step that has not been delivered.
    """
    (folder := run / name).mkdir(exist_ok=True)
    with (folder / ".next_step").open("a+", encoding="utf-8") as next_step_file:
        with suppress(OSError):  # The lock waits for a crashed job's feeder, which may still be at work.
            fcntl.lockf(next_step_file, fcntl.LOCK_EX)
        next_step_file.seek(0)
        first_step = min(first_step, int(next_step_file.read() or 0))
        config = json.loads((run / "config.json").read_bytes())
        writer_module = importlib.import_module(f"{__package__}.{name}_writer")
        dashboard: Dashboard = writer_module.Writer(folder, config, first_step)
        offset, stopping, next_step = 0, False, first_step
        while not stopping:
            stopping = bool(select.select([sys.stdin], [], [], POLL_SECONDS)[0])
            for line, end in read_lines(run / "metrics.jsonl", offset):
                offset = end
                if line.step >= first_step:
                    send(dashboard, line, run)
                    next_step = line.step + 1
        dashboard.close(job_failed=not sys.stdin.readline())
        next_step_file.truncate(0)  # The lines count as delivered only once the dashboard has closed.
        print(next_step, file=next_step_file)


def send(dashboard: Dashboard, line: MetricsLine, run: Path) -> None:
    """Send one line, with its step's previews if it has evaluation results. Bad previews are left out."""
    has_evaluation = any(not key.startswith(("train/", "perf/")) for key in line.metrics)
    try:
        dashboard.write(line, previews_at(run, line.step) if has_evaluation else [])
    except (OSError, ValueError, av.FFmpegError) as error:
        print(f"{USER_MESSAGE_PREFIX}step {line.step} goes without its previews: {error}", flush=True)
        dashboard.write(line, [])


if __name__ == "__main__":
    for stream in ("stdout", "stderr"):  # The job reads them, and the work must be finished after its death.
        ignore_failed_writes(stream)
    feed(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
