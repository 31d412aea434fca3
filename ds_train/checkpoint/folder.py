"""The layout of a run's folder, and the removal of the run's own checkpoints from it."""

import logging
import os
import re
import shutil
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from ds_train.checkpoint import manifest
from ds_train.checkpoint.manifest import Manifest, read_manifest
from ds_train.checkpoint.record import RunRecord, editing_record, fingerprint, read_record
from ds_train.checkpoint.write import commit, remove
from ds_train.errors import UserError, first_few

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointDir:
    """A folder of checkpoints. What starts with a dot there is being written or removed."""

    root: Path
    _spared: set[Path] = field(default_factory=set, compare=False)
    """Those that the log has already named as kept."""

    def path(self, step: int) -> Path:
        return self.root / f"step_{step:08d}"

    def key(self, path: Path) -> str:
        """Name a checkpoint as the run's record does."""
        return f"{self.root.name}/{path.name}"

    def newest_first(self) -> list[Path]:
        found = [path for path in self.root.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
        return sorted(found, key=step_of, reverse=True)

    def own_newest_first(self) -> list[Path]:
        """List the checkpoints that this run has saved here, without any that were copied or linked in."""
        saved = (read_record(self.root.parent) or RunRecord()).checkpoints
        return [
            path
            for path in self.newest_first()
            if self.key(path) in saved
            and (content := manifest_or_none(path))
            and fingerprint(content) == saved[self.key(path)]
        ]

    def add(self, staging: Path, content: Manifest) -> None:
        """Commit a staged checkpoint as this run's own."""
        path = self.path(content.progress.step)
        if os.path.lexists(path) and path in self.own_newest_first():
            self.discard(path)
        if os.path.lexists(path):
            RunFolder(self.root.parent).set_aside(path)
        with editing_record(self.root.parent) as record:
            record.checkpoints[self.key(path)] = fingerprint(content)
        commit(staging, path)

    def prune(self, keep: int | None) -> None:
        for path in self.own_newest_first()[keep:] if keep else []:
            self.discard(path)

    def discard(self, path: Path) -> None:
        """Remove one of the run's own checkpoints, unless the user has put something into it."""
        ours = {manifest.NAME, f".{manifest.NAME}", *read_manifest(path).files}
        if added := sorted(entry.name for entry in path.iterdir() if entry.name not in ours):
            if path not in self._spared:
                log.info("%s is kept, since it also holds %s.", path, first_few(added))
            self._spared.add(path)
            return
        with editing_record(self.root.parent) as record:
            if self.key(path) in record.doubtful:
                record.doubtful.remove(self.key(path))
                RunFolder(self.root.parent).set_aside(path)
            else:
                remove(path)
            record.checkpoints.pop(self.key(path), None)

    def sweep(self) -> None:
        """Remove what a killed job left half done."""
        for path in self.root.glob(".step_*"):
            if re.fullmatch(r"\.step_\d+\.([0-9a-f]{8}|removed)", path.name):
                shutil.rmtree(path, ignore_errors=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


def manifest_or_none(checkpoint: Path) -> Manifest | None:
    """Read a checkpoint's manifest, unless it is damaged or the folder is a link to another place."""
    try:
        return None if checkpoint.is_symlink() else read_manifest(checkpoint)
    except (OSError, UserError):
        return None


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = root / "config.json"
        self.log = root / "train.log"
        self.metrics = root / "metrics.jsonl"
        self.results = root / "results"
        self.stop_file = root / "STOP"
        self.resumed_from = root / ".resumed_from"
        self.checkpoints = CheckpointDir(root / "checkpoints")
        self.best = CheckpointDir(root / "best")
        self._aside = root / "set_aside" / datetime.now().strftime("%Y%m%d_%H%M%S_%f")

    def preview_stem(self, step: int, label: str) -> Path:
        return self.root / "previews" / f"step_{step:08d}_{label}"

    def trace(self, step: int, rank: int) -> Path:
        return self.root / "traces" / f"step_{step:08d}_rank_{rank}.json.gz"

    def set_aside(self, path: Path, *, copy: bool = False) -> None:
        """Move a file or a checkpoint that a job would replace to set_aside/, or copy a file there."""
        place = self._aside / (path.relative_to(self.root) if path.is_relative_to(self.root) else path.name)
        while os.path.lexists(place):
            place = place.with_name(f"{place.name}_")
        place.parent.mkdir(parents=True, exist_ok=True)
        (shutil.copy if copy else shutil.move)(path, place)
        log.info("%s, which this job would replace, is kept as %s", path, place)
