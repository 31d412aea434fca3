"""Brings a run's folder back to the step that a job starts from, without losing what cannot be made again."""

import logging
import os
from pathlib import Path
from typing import Any

from ds_train.checkpoint.best_criterion import compare, defaulted_arguments, held_out_digest
from ds_train.checkpoint.folder import RunFolder, step_of
from ds_train.checkpoint.manifest import Progress, read_manifest
from ds_train.checkpoint.record import RunRecord, editing_record, read_record, text_digest
from ds_train.checkpoint.run_identity import config_text, names_of, owns_config, rebuild_record
from ds_train.config.component import to_json
from ds_train.config.workload import Workload
from ds_train.monitor.history import cut_after
from ds_train.signals import RESTARTED
from ds_train.storage.writing import atomic_write

log = logging.getLogger(__name__)


def effective_resume_path(folder: RunFolder, chosen: Path | None) -> Path | None:
    """When a launcher repeats a command, its --resume must not undo what the job has done since."""
    repeated = chosen and RESTARTED in os.environ and folder.resumed_from.exists()
    obeyed = repeated and folder.resumed_from.read_bytes() == os.fsencode(chosen or "")
    return None if obeyed and folder.checkpoints.newest_first() else chosen


def first_unreported(progress: Progress | None) -> int:
    """The first step whose line of metrics a job writes."""
    return progress.step + progress.reported if progress else 0


def rewind(
    folder: RunFolder, progress: Progress | None, workload: Workload, config_file: Path, chosen: Path | None
) -> None:
    """Make the folder this job's. If the user has `chosen` the checkpoint, what followed it is set aside."""
    rebuild_record(folder, config_file)
    config, held_out = to_json(workload.config), held_out_digest(workload)
    step = progress.step if progress else -1
    earlier = (read_record(folder.root) or RunRecord()).held_out
    stale = [path for path in folder.checkpoints.newest_first() if step_of(path) > step]
    doubtful = []
    for path in folder.best.own_newest_first():
        contest = compare(
            read_manifest(path).config, config, earlier, held_out, defaulted_arguments(workload.config)
        )
        if contest == "other":
            log.info("%s was chosen by another measure or on other data, so the best is found anew.", path)
        if contest == "other" or ((chosen or not progress) and step_of(path) > step):
            stale.append(path)
        elif contest == "unknown":
            doubtful.append(folder.best.key(path))
    for path in stale:
        folder.set_aside(path)
    if folder.metrics.exists() and (stale or not progress):
        folder.set_aside(folder.metrics, copy=True)
    with editing_record(folder.root) as record:
        directories = folder.checkpoints, folder.best
        present = {directory.key(path) for directory in directories for path in directory.newest_first()}
        record.checkpoints = {key: value for key, value in record.checkpoints.items() if key in present}
        record.doubtful = [key for key in dict.fromkeys(record.doubtful + doubtful) if key in present]
        record.config_files = list(dict.fromkeys(record.config_files + names_of(config_file, folder)))
        record.configs = list(dict.fromkeys([*record.configs, text_digest(config_text(config))]))
        record.held_out = held_out or earlier
    folder.checkpoints.sweep()
    folder.best.sweep()
    cut_after(folder.metrics, first_unreported(progress) - 1)
    _write_config(folder, config)
    if chosen:
        folder.resumed_from.write_bytes(os.fsencode(chosen))
    elif RESTARTED not in os.environ:
        folder.resumed_from.unlink(missing_ok=True)


def _write_config(folder: RunFolder, config: dict[str, Any]) -> None:
    if os.path.lexists(folder.config) and not owns_config(folder):
        log.info(
            "%s has been edited, and stays as it is. Checkpoints hold the resolved config.", folder.config
        )
        return
    with atomic_write(folder.config, known_as_ours=True) as partial:
        partial.write_bytes(config_text(config))
