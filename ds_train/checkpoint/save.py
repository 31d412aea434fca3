"""Saves a checkpoint from all ranks.

Each rank writes its own file into a hidden staging folder. Rank 0 then adds the manifest and commits the
checkpoint by renaming that folder, so a job that is killed never leaves half a checkpoint in view.
"""

import json
import secrets
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_train.checkpoint import manifest
from ds_train.checkpoint.folder import CheckpointDir
from ds_train.checkpoint.manifest import DATA_FILE, FileEntry, Manifest, TensorEntry
from ds_train.checkpoint.write import Range, write_ranges, write_synced
from ds_train.config.workload import Workload
from ds_train.distributed.ranks import Ranks
from ds_train.errors import RunError
from ds_train.storage.tensor_files import DTYPE_NAMES


@dataclass(frozen=True)
class Snapshot:
    """What one rank contributes to a checkpoint."""

    ranges: list[Range]
    """This rank's share of the tensors."""
    manifest: Manifest
    """The manifest without its `files` and `tensors`, which saving fills in."""


class Saver:
    """Saves the checkpoints of one job. All ranks must construct it together."""

    def __init__(self, workload: Workload, ranks: Ranks) -> None:
        self.workload, self.ranks = workload, ranks
        # Ranks of a killed job may still be writing, so each job's staging folders have a random suffix.
        self.job_id = ranks.gather(secrets.token_hex(4))[0]

    def save(self, directory: CheckpointDir, snapshot: Snapshot) -> Path:
        """Write a checkpoint into `directory`, and return its path. All ranks must call it."""
        path = directory.path(snapshot.manifest.progress.step)
        staging = path.with_name(f".{path.name}.{self.job_id}")
        shares = self._on_all_ranks(path, staging, lambda: self._write_share(staging, snapshot.ranges))
        self._on_all_ranks(path, staging, lambda: self._commit(staging, directory, snapshot.manifest, shares))
        return path

    def _on_all_ranks(self, path: Path, staging: Path, write: Callable[[], Any]) -> list[Any]:
        """Call `write` and return every rank's result. If one fails, delete `staging` and raise on all."""
        try:
            outcome = [write(), None]
        except OSError as error:
            outcome = [None, f"rank {self.ranks.rank} could not write it: {error.strerror or error}"]
        results, failures = zip(*self.ranks.gather(outcome), strict=True)
        if any(failures):
            if self.ranks.is_first:
                shutil.rmtree(staging, ignore_errors=True)
            self.ranks.barrier()
            raise RunError(
                f"{path} was not saved, because {next(filter(None, failures))}. The earlier checkpoints are "
                "intact. Free some space or repair the disk, and run the same command to resume."
            )
        return list(results)

    def _write_share(self, staging: Path, ranges: list[Range]) -> list[Any]:
        """Write this rank's file. Return its size and checksum, and `[shape, dtype]` by tensor key."""
        staging.mkdir(parents=True, exist_ok=True)
        file_entry = write_ranges(staging / _file_name(self.ranks.rank), ranges)
        # Exactly one rank holds the first element of a tensor, so that rank describes it.
        first_ranges = [part for part in ranges if part.start == 0]
        layouts = {part.key: [part.shape, DTYPE_NAMES[part.values.dtype]] for part in first_ranges}
        return [file_entry.model_dump(), layouts]

    def _commit(self, staging: Path, directory: CheckpointDir, content: Manifest, shares: list[Any]) -> None:
        """Add data.json and the manifest, and move the checkpoint into `directory`. Only rank 0 acts."""
        if not self.ranks.is_first:
            return
        files: dict[str, FileEntry] = {}
        tensors: dict[str, TensorEntry] = {}
        for rank, (file_entry, layouts) in enumerate(shares):
            files[_file_name(rank)] = FileEntry(**file_entry)
            tensors |= {key: TensorEntry(shape=shape, dtype=dtype) for key, (shape, dtype) in layouts.items()}
        listing = json.dumps(self.workload.dataset_summary("train"), indent=0).encode()
        files[DATA_FILE] = write_synced(staging / DATA_FILE, [listing])
        content = content.model_copy(update={"files": files, "tensors": dict(sorted(tensors.items()))})
        write_synced(staging / manifest.NAME, [content.to_bytes()])
        directory.add(staging, content)


def _file_name(rank: int) -> str:
    return f"rank_{rank:05d}.safetensors"
