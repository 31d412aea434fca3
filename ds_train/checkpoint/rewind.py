"""Brings a run's folder back to the step that a job starts from.

Later lines of metrics.jsonl are cut off. Checkpoints that no longer belong to the run's history are moved to
set_aside/ and never deleted, since they may be impossible to make again.
"""

import logging
import os
from pathlib import Path
from typing import Any

from ds_train.checkpoint.best_criterion import compare_criteria, held_out_default_switches, held_out_digest
from ds_train.checkpoint.folder import RunFolder, step_of
from ds_train.checkpoint.manifest import Progress, read_manifest
from ds_train.checkpoint.record import RunRecord, editing_record, read_record, text_digest
from ds_train.checkpoint.run_identity import config_file_names, config_text, owns_config, rebuild_record
from ds_train.config.component import to_json
from ds_train.config.workload import Workload
from ds_train.monitor.history import cut_after
from ds_train.signals import RESTARTED
from ds_train.storage.writing import atomic_write

log = logging.getLogger(__name__)


def effective_resume_path(folder: RunFolder, chosen: Path | None) -> Path | None:
    """Return the `--resume` path `chosen`, or None if a restarted job has already resumed from it.

    A launcher restarts a job with the same command, whose `--resume` must not undo the progress since then.
    """
    is_restart = chosen and RESTARTED in os.environ and folder.resumed_from.exists()
    already_resumed = is_restart and folder.resumed_from.read_bytes() == os.fsencode(chosen or "")
    return None if already_resumed and folder.checkpoints.newest_first() else chosen


def first_unreported_step(progress: Progress | None) -> int:
    """Return the first step for which a job that resumes from `progress` writes a line of metrics."""
    return progress.step + progress.reported if progress else 0


def rewind(
    folder: RunFolder, progress: Progress | None, workload: Workload, config_file: Path, chosen: Path | None
) -> None:
    """Set aside outdated checkpoints, cut back metrics.jsonl, and update the record and config.json.

    `progress` is that of the resumed checkpoint, or None in a new run. `chosen` is the path given to
    `--resume`. A later checkpoint in best/ is set aside only with `--resume` or in a new run. Only rank 0
    calls this.
    """
    rebuild_record(folder, config_file)
    config, new_digest = to_json(workload.config), held_out_digest(workload)
    step = progress.step if progress else -1
    old_digest = (read_record(folder.root) or RunRecord()).held_out
    outdated = [path for path in folder.checkpoints.newest_first() if step_of(path) > step]
    doubtful = []  # These best checkpoints may have been scored on other data. See `RunRecord.doubtful`.
    switches = held_out_default_switches(workload.config)
    for path in folder.best.own_newest_first():
        criterion = compare_criteria(read_manifest(path).config, config, old_digest, new_digest, switches)
        if criterion == "other":
            log.info("%s was chosen by another metric or on other data, so the best is chosen anew.", path)
        if criterion == "other" or ((chosen or not progress) and step_of(path) > step):
            outdated.append(path)
        elif criterion == "unknown":
            doubtful.append(folder.best.key(path))
    for path in outdated:
        folder.set_aside(path)
    if folder.metrics.exists() and (outdated or not progress):
        folder.set_aside(folder.metrics, copy=True)
    with editing_record(folder.root) as record:
        directories = folder.checkpoints, folder.best
        present = {directory.key(path) for directory in directories for path in directory.newest_first()}
        record.checkpoints = {key: value for key, value in record.checkpoints.items() if key in present}
        record.doubtful = [key for key in dict.fromkeys(record.doubtful + doubtful) if key in present]
        file_names = config_file_names(config_file, folder)
        record.config_files = list(dict.fromkeys(record.config_files + file_names))
        record.configs = list(dict.fromkeys([*record.configs, text_digest(config_text(config))]))
        record.held_out = new_digest or old_digest
    folder.checkpoints.remove_unfinished()
    folder.best.remove_unfinished()
    cut_after(folder.metrics, first_unreported_step(progress) - 1)
    _write_config(folder, config)
    if chosen:
        folder.resumed_from.write_bytes(os.fsencode(chosen))
    elif RESTARTED not in os.environ:
        folder.resumed_from.unlink(missing_ok=True)


def _write_config(folder: RunFolder, config: dict[str, Any]) -> None:
    """Write the resolved config to config.json, unless the user has edited that file."""
    if os.path.lexists(folder.config) and not owns_config(folder):
        log.info("%s has been edited, so it is kept. Checkpoints hold the resolved config.", folder.config)
        return
    with atomic_write(folder.config, known_as_ours=True) as partial:
        partial.write_bytes(config_text(config))
