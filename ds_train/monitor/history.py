"""metrics.jsonl: one line per reported step, in order, as if the run had never stopped."""

import json
import math
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ds_train.storage.json_text import parse_json_object


class Line(NamedTuple):
    step: int
    metrics: dict[str, float]
    """The finite ones."""


def append(path: Path, step: int, metrics: Mapping[str, float]) -> None:
    finite = {name: value if math.isfinite(value) else None for name, value in sorted(metrics.items())}
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"step": step, **finite}) + "\n")


def read_lines(path: Path, offset: int = 0) -> Iterator[tuple[Line, int]]:
    """Yield the whole lines from this byte on, each with where it ends. A job may be writing the last."""
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(offset)
        for text in file:
            if not text.endswith(b"\n"):
                break
            offset += len(text)
            if line := _parsed(text):
                yield line, offset


def cut_after(path: Path, step: int) -> None:
    """Drop the lines of later steps, and one that a kill cut short. It reads only what it drops."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as lines:
            end = lines.rfind(b"\n") + 1
            while end and _step(lines[(start := lines.rfind(b"\n", 0, end - 1) + 1) : end]) > step:
                end = start
        file.truncate(end)


def _step(text: bytes) -> float:
    return line.step if (line := _parsed(text)) else math.inf


def _parsed(text: bytes) -> Line | None:
    """Parse one line, or return None for one that is damaged."""
    try:
        values = {
            key: value
            for key, value in parse_json_object(text).items()
            if isinstance(value, (int, float)) and math.isfinite(value)
        }
        return Line(int(values.pop("step")), values)
    except (KeyError, OverflowError, ValueError):
        return None
