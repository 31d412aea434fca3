"""Brings a run's folder back to the step that a job starts from, without losing what cannot be made again."""

import json
import logging
import shutil
from datetime import datetime
from pathlib import Path
from typing import Any

from ds_train.checkpoint.folder import RunFolder, step_of
from ds_train.checkpoint.manifest import Damaged, Progress, read_manifest
from ds_train.errors import UserError
from ds_train.monitor.history import cut_after

log = logging.getLogger(__name__)


def check_is_ours(folder: RunFolder) -> None:
    """An export has a config.json too, and so may a user's own folder. A run's is resolved."""
    if folder.config.exists() and not folder.log.exists() and b'"resume"' not in folder.config.read_bytes():
        raise UserError(
            f"{folder.config} is not a run's, and would be overwritten. Choose another --work-dir."
        )


def rewind(folder: RunFolder, progress: Progress | None, config: dict[str, Any], *, chosen: bool) -> None:
    """`chosen` says that the user picked the checkpoint, so that what followed it will not come again."""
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
    cut_after(folder.metrics, step if progress and progress.reported else step - 1)
    folder.config.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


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
