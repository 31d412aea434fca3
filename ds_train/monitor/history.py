"""Writes, reads and truncates metrics.jsonl, which has one JSON object for each reported step.

A resumed job cuts off the lines after its checkpoint, so the file reads as if the run had never stopped.
"""

import json
import math
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ds_train.storage.json_text import parse_json_object


class MetricsLine(NamedTuple):
    step: int
    metrics: dict[str, float]
    """Only the finite values are included."""


def append(path: Path, step: int, metrics: Mapping[str, float]) -> None:
    """Append the line of one step. A value that is not finite is written as null."""
    finite = {name: value if math.isfinite(value) else None for name, value in sorted(metrics.items())}
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"step": step, **finite}) + "\n")


def read_lines(path: Path, offset: int = 0) -> Iterator[tuple[MetricsLine, int]]:
    """Yield each complete line from byte `offset` on, with the offset of its end.

    Damaged lines are skipped, and so is an unfinished last line, which a job may still be writing.
    """
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(offset)
        for text in file:
            if not text.endswith(b"\n"):
                break
            offset += len(text)
            if line := _parse_line(text):
                yield line, offset


def cut_after(path: Path, step: int) -> None:
    """Drop the lines after `step`, and a last line that a kill left unfinished.

    It searches backwards from the end, so it reads little more than it drops.
    """
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as lines:
            end = lines.rfind(b"\n") + 1
            while end:
                start = lines.rfind(b"\n", 0, end - 1) + 1
                if (line := _parse_line(lines[start:end])) and line.step <= step:
                    break
                end = start
        file.truncate(end)


def _parse_line(text: bytes) -> MetricsLine | None:
    """Parse one line, or return None for one that is damaged."""
    try:
        values = {
            key: value
            for key, value in parse_json_object(text).items()
            if isinstance(value, (int, float)) and math.isfinite(value)
        }
        return MetricsLine(int(values.pop("step")), values)
    except (KeyError, OverflowError, ValueError):
        return None
