"""Brings a run's folder back to the step that a job starts from, without losing what cannot be made again."""

import json
import logging
import os
import shutil
from datetime import datetime
from pathlib import Path
from typing import Any

from ds_train.checkpoint.folder import RunFolder, step_of
from ds_train.checkpoint.manifest import Damaged, Progress, read_manifest
from ds_train.errors import UserError
from ds_train.monitor.history import cut_after
from ds_train.stop import RESTARTED

log = logging.getLogger(__name__)


def check_is_ours(folder: RunFolder) -> None:
    """An export has a config.json too, and so may a user's own folder. A run's is resolved."""
    if folder.config.exists() and not folder.log.exists() and b'"resume"' not in folder.config.read_bytes():
        raise UserError(
            f"{folder.config} is not a run's, and would be overwritten. Choose another --work-dir."
        )


def still_chosen(folder: RunFolder, chosen: Path | None) -> Path | None:
    """When a launcher repeats a command, its --resume must not undo what the job has done since."""
    repeated = chosen and RESTARTED in os.environ and folder.resumed_from.exists()
    obeyed = repeated and folder.resumed_from.read_bytes() == os.fsencode(chosen or "")
    return None if obeyed and folder.checkpoints.newest_first() else chosen


def first_unreported(progress: Progress | None) -> int:
    """The first step whose line of metrics a job writes."""
    return progress.step + progress.reported if progress else 0


def rewind(folder: RunFolder, progress: Progress | None, config: dict[str, Any], chosen: Path | None) -> None:
    """If the user has `chosen` the checkpoint, what followed it will not come again."""
    step = progress.step if progress else -1
    stale = [path for path in folder.checkpoints.newest_first() if step_of(path) > step]
    for path in folder.best.newest_first():
        if ((chosen or not progress) and step_of(path) > step) or not _competes(path, config):
            stale.append(path)
    if stale or (not progress and folder.metrics.exists()):
        aside = folder.root / "set_aside" / datetime.now().strftime("%Y%m%d_%H%M%S_%f")
        aside.mkdir(parents=True)
        for path in stale:
            (aside / path.parent.name).mkdir(exist_ok=True)
            path.rename(aside / path.parent.name / path.name)
        if folder.metrics.exists():
            shutil.copy(folder.metrics, aside)
        log.info("What this job would replace is kept in %s", aside)
    folder.checkpoints.sweep()
    folder.best.sweep()
    cut_after(folder.metrics, first_unreported(progress) - 1)
    folder.config.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    if chosen:
        folder.resumed_from.write_bytes(os.fsencode(chosen))
    elif RESTARTED not in os.environ:
        folder.resumed_from.unlink(missing_ok=True)


def _competes(best: Path, config: dict[str, Any]) -> bool:
    """Whether this job's scores can be compared with that checkpoint's."""

    def contest(config: dict[str, Any]) -> tuple[object, ...]:
        settings = config["evaluation"]
        data = config["data"]["test" if settings["best"].startswith("test") else "val"]
        return settings["best"], settings["max_samples"], data | {"root": None}  # A folder may move.

    try:
        return config["evaluation"]["best"] is None or contest(read_manifest(best).config) == contest(config)
    except Damaged:
        return False
