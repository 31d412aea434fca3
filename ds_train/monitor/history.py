"""metrics.jsonl: one line per reported step, in order, as if the run had never stopped."""

import json
import math
import mmap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Line(NamedTuple):
    step: int
    metrics: dict[str, float]
    """The finite ones."""


def append(path: Path, step: int, metrics: Mapping[str, float]) -> None:
    finite = {name: value if math.isfinite(value) else None for name, value in sorted(metrics.items())}
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"step": step, **finite}) + "\n")


def lines_from(path: Path, offset: int = 0) -> tuple[list[Line], int]:
    """The whole lines from this byte on, and where they end. A job may be writing the last."""
    lines = []
    if path.exists():
        with path.open("rb") as file:
            file.seek(offset)
            for text in file:
                if not text.endswith(b"\n"):
                    break
                offset += len(text)
                with suppress(AttributeError, KeyError, OverflowError, TypeError, ValueError):
                    values = {
                        key: each for key, each in json.loads(text).items() if isinstance(each, int | float)
                    }
                    step = int(values.pop("step"))
                    lines.append(
                        Line(step, {key: each for key, each in values.items() if math.isfinite(each)})
                    )
    return lines, offset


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


def _step(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"])
    except (KeyError, TypeError, ValueError):
        return math.inf
