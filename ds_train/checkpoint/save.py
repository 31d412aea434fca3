"""Saves a checkpoint: every rank stages its own file, and rank 0 commits them together."""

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
    """Saving adds the lists of files and tensors to it."""


class Saver:
    def __init__(self, workload: Workload, ranks: Ranks) -> None:
        self.workload, self.ranks = workload, ranks
        # Ranks of a killed job may still be writing, so each job stages under names of its own.
        self.job = ranks.gather(secrets.token_hex(4))[0]

    def save(self, directory: CheckpointDir, snapshot: Snapshot) -> Path:
        """Write a checkpoint into `directory`, and return its path. All ranks must call it."""
        path = directory.path(snapshot.manifest.progress.step)
        staging = path.with_name(f".{path.name}.{self.job}")
        shares = self._together(path, staging, lambda: self._write_own(staging, snapshot.ranges))
        self._together(path, staging, lambda: self._commit(staging, directory, snapshot.manifest, shares))
        return path

    def _together(self, path: Path, staging: Path, write: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If one cannot write, all give up, and the space is freed again."""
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
                "whole. Free some space or mend the disk, and run the same command to go on from the newest."
            )
        return list(results)

    def _write_own(self, staging: Path, ranges: list[Range]) -> list[Any]:
        staging.mkdir(parents=True, exist_ok=True)
        entry = write_ranges(staging / _file_name(self.ranks.rank), ranges)
        # One rank has the start of each tensor, and describes it.
        tensors = {
            each.key: [each.shape, DTYPE_NAMES[each.values.dtype]] for each in ranges if each.start == 0
        }
        return [entry.model_dump(), tensors]

    def _commit(self, staging: Path, directory: CheckpointDir, content: Manifest, shares: list[Any]) -> None:
        if not self.ranks.is_first:
            return
        files = {_file_name(rank): FileEntry(**entry) for rank, (entry, _) in enumerate(shares)}
        data = json.dumps(self.workload.listing("train"), indent=0).encode()
        files[DATA_FILE] = write_synced(staging / DATA_FILE, [data])
        tensors = {
            key: TensorEntry(shape=each[0], dtype=each[1]) for _, own in shares for key, each in own.items()
        }
        content = content.model_copy(update={"files": files, "tensors": dict(sorted(tensors.items()))})
        write_synced(staging / manifest.NAME, [content.to_bytes()])
        directory.add(staging, content)


def _file_name(rank: int) -> str:
    return f"rank_{rank:05d}.safetensors"
