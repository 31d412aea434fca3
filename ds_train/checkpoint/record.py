"""Keeps a run's record: a hidden file that lists what the run has written in its folder.

A job removes or replaces only what the record lists, so the files that a user puts there are safe.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from ds_train.checkpoint.manifest import Manifest
from ds_train.storage.writing import atomic_write

NAME = ".ds-train-run.json"


class RunRecord(BaseModel):
    """The record's content. It never holds the run folder's own path, so the run may move or be copied."""

    config_files: list[str] = []
    """The config files that have trained this run."""
    configs: list[str] = []
    """The `text_digest` of each config.json that the run's jobs have written."""
    checkpoints: dict[str, str] = {}
    """The `fingerprint` of each checkpoint that the run has saved and not yet removed, by relative path."""
    held_out: str | None = None
    """A hash of the data that the best checkpoint was scored on."""
    doubtful: list[str] = []
    """Best checkpoints that may have been scored on other data. When beaten, they move to set_aside/."""


def read_record(run: Path) -> RunRecord | None:
    """Read the record of a run folder, or return None if it has none."""
    try:
        return RunRecord.model_validate(json.loads((run / NAME).read_bytes()))
    except (OSError, ValueError):
        return None


@contextmanager
def editing_record(run: Path) -> Iterator[RunRecord]:
    """Yield the record for editing, then write it. Only the rank that holds the folder's lock may do this."""
    yield (record := read_record(run) or RunRecord())
    with atomic_write(run / NAME, known_as_ours=True) as partial:
        partial.write_text(json.dumps(record.model_dump(), indent=1) + "\n", encoding="utf-8")


def fingerprint(manifest: Manifest) -> str:
    """Hash a checkpoint's file list and config, which identify it even after `amend_progress`."""
    return text_digest(json.dumps(manifest.model_dump(include={"files", "config"}), sort_keys=True).encode())


def text_digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]
