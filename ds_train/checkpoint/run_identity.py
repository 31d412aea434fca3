"""Decides whose run a folder holds, and which of its files are that run's."""

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ds_train.checkpoint.folder import RunFolder, manifest_or_none, step_of
from ds_train.checkpoint.manifest import Manifest
from ds_train.checkpoint.record import editing_record, fingerprint, read_record, text_digest
from ds_train.config.component import to_json
from ds_train.config.files import BUILT_IN
from ds_train.config.schema import Config
from ds_train.errors import UserError, first_few
from ds_train.monitor.logs import is_run_log

RESOLVED_KEYS = {"task", "data", "optim", "engine", "train", "evaluation", "checkpoint", "resume", "work_dir"}
METRICS_START = b'{"step": '
SETTINGS_OF_A_JOB = (
    "work_dir",
    "engine.zero_stage",
    "logging.",
    "train.stop_at",
    "train.time_limit",
    "train.hang_timeout",
    "data.num_workers",
)
"""These differ between the jobs of one run, and do not tell it from another."""


def check_run_folder(folder: RunFolder, config_file: Path | None = None) -> None:
    """Refuse a folder whose config.json or metrics.jsonl a job would replace, though no job wrote it."""
    record = read_record(folder.root)
    is_run = bool(record or _has_checkpoints(folder) or (_stored_config(folder) and is_run_log(folder.log)))
    if os.path.lexists(folder.config):
        # To train from the run's own config.json after an edit is fine: the job then leaves it as it is.
        is_input = config_file and folder.config.exists() and folder.config.samefile(config_file)
        if not (is_run and (is_input or owns_config(folder))):
            raise UserError(_not_ours(folder.config))
    if os.path.lexists(folder.metrics):
        if folder.metrics.is_symlink() or not folder.metrics.is_file():
            raise UserError(_not_ours(folder.metrics))
        with folder.metrics.open("rb") as file:
            start = file.read(len(METRICS_START))
        if start and not (is_run and METRICS_START.startswith(start)):
            raise UserError(_not_ours(folder.metrics))


def _not_ours(path: Path) -> str:
    return (
        f"{path} is not as a run wrote it, and would be overwritten. Move it away, or choose another "
        "--work-dir."
    )


def _has_checkpoints(folder: RunFolder) -> bool:
    return any(map(manifest_or_none, folder.checkpoints.newest_first() + folder.best.newest_first()))


def owns_config(folder: RunFolder) -> bool:
    """Tell whether config.json is as a job wrote it. Without a record, only its form can show that."""
    if folder.config.is_symlink() or not folder.config.is_file():
        return False
    if record := read_record(folder.root):
        return text_digest(folder.config.read_bytes()) in record.configs
    return _stored_config(folder) is not None


def config_text(config: dict[str, Any]) -> bytes:
    return (json.dumps(config, indent=2) + "\n").encode()


def _stored_config(folder: RunFolder) -> dict[str, Any] | None:
    """Read config.json, if it is a resolved config in the layout that a job gives it."""
    try:
        config = json.loads(text := folder.config.read_bytes())
    except (OSError, RecursionError, ValueError):
        return None
    is_resolved = isinstance(config, dict) and config.keys() >= RESOLVED_KEYS
    return config if is_resolved and text == config_text(config) else None


def names_of(config_file: Path, folder: RunFolder) -> list[str]:
    """Name a config file in two ways, of which one stays when the run moves and one when the project does."""
    path = config_file.resolve()
    if path.is_relative_to(BUILT_IN):
        return [f"the built-in {path.relative_to(BUILT_IN)}"]
    return [str(path), os.path.relpath(path, folder.root.resolve())]


def clash_in_default_folder(folder: RunFolder, config_file: Path, config: Config) -> str | None:
    """Explain why this config file may not use its default folder, which is named after it alone."""
    way_out = (
        "Give this one a folder of its own with --work-dir. If it is the same run, say so once with "
        f"--work-dir {folder.root}"
    )
    if (record := read_record(folder.root)) and record.config_files:
        if set(record.config_files) & set(names_of(config_file, folder)):
            return None
        return f"{folder.root} holds the run of {record.config_files[0]}, not of {config_file}. {way_out}"
    # Without a record, a changed setting is an edit, unless another config file could be meant. A data set's
    # default is no sign of either, since its class may have changed.
    manifests = filter(None, map(manifest_or_none, folder.checkpoints.newest_first()))
    stored = next((content.config for content in manifests), None) or _stored_config(folder) or {}
    datasets = {split: getattr(config.data, split) for split in ("train", "val", "test")}
    defaults = [
        f"data.{split}.{name}" for split, data in datasets.items() if data for name in data.defaulted()
    ]
    keys = differing_keys(stored, to_json(config))
    keys = [key for key in keys if key not in defaults and not key.startswith(SETTINGS_OF_A_JOB)]
    if keys and (namesake := next(_namesakes(config_file, folder), None)):
        return (
            f"{folder.root} holds a run that may be of {namesake}: it differs from {config_file} in "
            f"{first_few(keys)}. {way_out}"
        )
    return None


def differing_keys(old: Any, new: Any, key: str = "") -> list[str]:
    """List the dotted keys that both JSON configs have, but with different values."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [key] if old != new else []
    shared = [name for name in old if name in new]
    return [
        found
        for name in shared
        for found in differing_keys(old[name], new[name], f"{key}.{name}".lstrip("."))
    ]


def _namesakes(config_file: Path, folder: RunFolder) -> Iterator[Path]:
    """Find other config files nearby that have the same default folder."""
    path, here = config_file.resolve(), Path.cwd()
    if path.is_relative_to(BUILT_IN):
        return
    siblings = [] if path.parent == here else path.parent.parent.glob("[!.]*/")
    for place in itertools.chain([path.parent, here], siblings, here.glob("[!.]*/"), here.glob("[!.]*/*/")):
        # A run's or an export's config.json is not what anybody trains from.
        is_output = any(any(place.glob(pattern)) for pattern in ("metrics.jsonl", "*.safetensors"))
        for suffix in (".py", ".yaml", ".yml") if is_output else (".py", ".yaml", ".yml", ".json"):
            other = place / f"{path.stem}{suffix}"
            if os.path.isfile(other) and not other.samefile(path):  # noqa: PTH113 (`is_file` may raise)
                yield other


def _may_be_a_best(content: Manifest) -> bool:
    """Tell whether a checkpoint may have been copied from best/: it was the best, and no save was due."""
    step, best = content.progress.step, content.progress.best
    every = str(content.config["checkpoint"]["every"]).removesuffix("_steps")
    is_due = every.isdecimal() and int(every) > 0 and step % int(every) == 0
    return best is not None and best.step == step and not is_due


def rebuild_record(folder: RunFolder, config_file: Path) -> None:
    """Rebuild a missing record, as after `cp run/*`, from the checkpoints that are evidently the run's."""
    if read_record(folder.root):
        return
    stored = _stored_config(folder)
    found = {
        directory: {path: content for path in directory.newest_first() if (content := manifest_or_none(path))}
        for directory in (folder.checkpoints, folder.best)
    }
    from_here = {
        path: content
        for contents in found.values()
        for path, content in contents.items()
        if stored and all(content.config.get(key) == stored.get(key) for key in ("work_dir", "seed"))
    }
    saved = [path for path in found[folder.checkpoints] if path in from_here]
    own = {path: from_here[path] for path in saved if path == saved[0] or not _may_be_a_best(from_here[path])}
    latest = from_here[saved[0]].progress if saved else None
    for path, content in found[folder.best].items():
        best = content.progress.best
        # A job may have been killed between saving a best and its next checkpoint.
        is_ahead = path in from_here and (latest is None or step_of(path) > latest.step)
        if best and best.step == step_of(path) and (is_ahead or (latest and latest.best == best)):
            own[path] = content
    is_saved = any(content.config == stored for contents in found.values() for content in contents.values())
    if stored and not is_saved:  # Nothing shows that the user has not edited it.
        if folder.config.samefile(config_file):
            stored = None
        else:
            folder.set_aside(folder.config, copy=True)
    with editing_record(folder.root) as record:
        record.configs = [text_digest(config_text(stored))] if stored else []
        record.checkpoints = {
            directory.key(path): fingerprint(own[path])
            for directory in found
            for path in found[directory]
            if path in own
        }
