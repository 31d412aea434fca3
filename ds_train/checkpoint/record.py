"""A run's record of what it has written in its folder. Nothing else there is ever removed or replaced."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ds_train.checkpoint.manifest import Manifest
from ds_train.storage.writing import atomic_write

NAME = ".ds-train-run.json"


class RunRecord(BaseModel):
    """It lies in the run folder and names no file by that folder's path, so the run may move or be copied."""

    config_files: list[str] = []
    """The config files that have trained this run."""
    configs: list[str] = []
    """Hashes of the texts that its jobs have written as config.json."""
    checkpoints: dict[str, str] = {}
    """The `fingerprint` of each checkpoint that it has saved and not yet removed, by its path in the run."""
    held_out: str | None = None
    """A hash of the data that its best checkpoint was scored on."""
    doubtful: list[str] = []
    """Best checkpoints whose data could not be compared with today's. A better one only moves them aside."""


def read_record(run: Path) -> RunRecord | None:
    """Read the record of a run folder, or return None if it has none."""
    try:
        return RunRecord.model_validate(json.loads((run / NAME).read_bytes()))
    except (OSError, ValidationError, ValueError):
        return None


@contextmanager
def editing_record(run: Path) -> Iterator[RunRecord]:
    """Yield the record, and then store it. Only the rank that holds the folder's lock may do this."""
    yield (record := read_record(run) or RunRecord())
    with atomic_write(run / NAME, known_as_ours=True) as partial:
        partial.write_text(json.dumps(record.model_dump(), indent=1) + "\n", encoding="utf-8")


def fingerprint(manifest: Manifest) -> str:
    """Hash what tells a checkpoint from any other, and stays when its progress is amended."""
    return text_digest(json.dumps(manifest.model_dump(include={"files", "config"}), sort_keys=True).encode())


def text_digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]
