"""The layout of a run's folder."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from ds_train.checkpoint.write import remove


@dataclass(frozen=True)
class Shelf:
    """A folder of checkpoints. What starts with a dot there is being written or removed."""

    root: Path

    def path(self, step: int) -> Path:
        return self.root / f"step_{step:08d}"

    def newest_first(self) -> list[Path]:
        found = [path for path in self.root.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
        return sorted(found, key=step_of, reverse=True)

    def prune(self, keep: int | None) -> None:
        for path in self.newest_first()[keep:] if keep else []:
            remove(path)

    def sweep(self) -> None:
        """Remove what a killed job left half done."""
        for path in self.root.glob(".step_*"):
            shutil.rmtree(path, ignore_errors=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = root / "config.json"
        self.log = root / "train.log"
        self.metrics = root / "metrics.jsonl"
        self.results = root / "results"
        self.stop_file = root / "STOP"
        self.resumed_from = root / ".resumed_from"
        self.checkpoints = Shelf(root / "checkpoints")
        self.best = Shelf(root / "best")

    def preview_stem(self, step: int, label: str) -> Path:
        return self.root / "previews" / f"step_{step:08d}_{label}"

    def trace(self, step: int, rank: int) -> Path:
        return self.root / "traces" / f"step_{step:08d}_rank_{rank}.json.gz"
