"""Defines the layout of a run's folder (`work_dir`), and adds and removes the checkpoints in it.

Only the run's own checkpoints are ever removed: those that its record lists as saved by it (see record.py).
Anything else that is in a job's way is moved to set_aside/.
"""

import logging
import os
import re
import shutil
from collections.abc import Iterator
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
    """A folder such as checkpoints/ or best/. Its hidden entries are being written or removed."""

    root: Path
    _logged_as_kept: set[Path] = field(default_factory=set, compare=False)
    """The checkpoints that `discard` has already reported as kept, so that it logs each only once."""

    def path(self, step: int) -> Path:
        return self.root / f"step_{step:08d}"

    def key(self, path: Path) -> str:
        """Return a checkpoint's name in the run's record, such as "best/step_00000100"."""
        return f"{self.root.name}/{path.name}"

    def newest_first(self) -> list[Path]:
        """List all checkpoints here, whoever saved them, from the highest step to the lowest."""
        found = [path for path in self.root.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
        return sorted(found, key=step_of, reverse=True)

    def manifests(self) -> Iterator[tuple[Path, Manifest]]:
        """Yield each checkpoint with its manifest, newest first. Links and damaged manifests are skipped."""
        for path in self.newest_first():
            if content := manifest_or_none(path):
                yield path, content

    def own_newest_first(self) -> list[Path]:
        """List the checkpoints that this run has saved here, without any that were copied or linked in."""
        saved = (read_record(self.root.parent) or RunRecord()).checkpoints
        return [
            path for path, content in self.manifests() if saved.get(self.key(path)) == fingerprint(content)
        ]

    def add(self, staging: Path, content: Manifest) -> None:
        """Rename the finished folder `staging` to its step's name, and record it as this run's own."""
        path = self.path(content.progress.step)
        if os.path.lexists(path) and path in self.own_newest_first():
            self.discard(path)
        if os.path.lexists(path):
            RunFolder(self.root.parent).set_aside(path)
        with editing_record(self.root.parent) as record:
            record.checkpoints[self.key(path)] = fingerprint(content)
        commit(staging, path)

    def prune(self, keep: int | None) -> None:
        """Discard all but the newest `keep` of the run's own checkpoints. None keeps them all."""
        for path in self.own_newest_first()[keep:] if keep else []:
            self.discard(path)

    def discard(self, path: Path) -> None:
        """Remove one of the run's own checkpoints, unless the user has added files to it.

        A checkpoint that the record lists as `doubtful` is moved to set_aside/ instead.
        """
        our_files = {manifest.NAME, f".{manifest.NAME}", *read_manifest(path).files}
        if added := sorted(entry.name for entry in path.iterdir() if entry.name not in our_files):
            if path not in self._logged_as_kept:
                log.info("%s is kept, since it also holds %s.", path, first_few(added))
            self._logged_as_kept.add(path)
            return
        with editing_record(self.root.parent) as record:
            if self.key(path) in record.doubtful:
                record.doubtful.remove(self.key(path))
                RunFolder(self.root.parent).set_aside(path)
            else:
                remove(path)
            record.checkpoints.pop(self.key(path), None)

    def remove_unfinished(self) -> None:
        """Delete the hidden folders that a killed job left half written or half removed."""
        for path in self.root.glob(".step_*"):  # The name ends in the id of the saving job, or "removed".
            if re.fullmatch(r"\.step_\d+\.([0-9a-f]{8}|removed)", path.name):
                shutil.rmtree(path, ignore_errors=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


def manifest_or_none(checkpoint: Path) -> Manifest | None:
    """Return a checkpoint's manifest, or None if it is unreadable or the folder is a symbolic link."""
    try:
        return None if checkpoint.is_symlink() else read_manifest(checkpoint)
    except (OSError, UserError):
        return None


class RunFolder:
    """The paths of the files and folders that a run writes under its `work_dir`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = root / "config.json"
        self.log = root / "train.log"
        self.metrics = root / "metrics.jsonl"
        self.results = root / "results"
        self.stop_file = root / "STOP"
        self.resumed_from = root / ".resumed_from"
        """Holds the path given to `--resume`, so that a restarted job does not go back to it."""
        self.checkpoints = CheckpointDir(root / "checkpoints")
        self.best = CheckpointDir(root / "best")
        self._set_aside_dir = root / "set_aside" / datetime.now().strftime("%Y%m%d_%H%M%S_%f")

    def preview_stem(self, step: int, label: str) -> Path:
        """Return the path of a preview picture or video, without its suffix."""
        return self.root / "previews" / f"step_{step:08d}_{label}"

    def trace(self, step: int, rank: int) -> Path:
        """Return the path of a rank's profiler trace."""
        return self.root / "traces" / f"step_{step:08d}_rank_{rank}.json.gz"

    def set_aside(self, path: Path, *, copy: bool = False) -> None:
        """Move a file or a checkpoint that a job would replace to set_aside/, or copy a file there."""
        name = path.relative_to(self.root) if path.is_relative_to(self.root) else path.name
        target = self._set_aside_dir / name
        while os.path.lexists(target):
            target = target.with_name(f"{target.name}_")
        target.parent.mkdir(parents=True, exist_ok=True)
        (shutil.copy if copy else shutil.move)(path, target)
        log.info("%s, which this job would replace, is kept as %s", path, target)
