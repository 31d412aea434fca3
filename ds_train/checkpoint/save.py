"""Saves a checkpoint from all ranks.

Each rank writes its own files into a hidden staging folder. Rank 0 then adds the manifest and commits the
checkpoint by renaming that folder, so a job that is killed never leaves half a checkpoint in view.
"""

import secrets
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ds_train.checkpoint import manifest
from ds_train.checkpoint.folder import CheckpointDir, RunFolder
from ds_train.checkpoint.frozen_files import FrozenFiles, find_earlier_files, frozen_file_name
from ds_train.checkpoint.manifest import DATA_FILE, Contents, TensorEntry
from ds_train.checkpoint.snapshot import Snapshot
from ds_train.checkpoint.write import Range, write_ranges, write_synced
from ds_train.checkpoint.writer import WriterRanks
from ds_train.config.schema import Config
from ds_train.distributed.ranks import Ranks
from ds_train.errors import RunError
from ds_train.storage.tensor_files import DTYPE_NAMES

Share = tuple[Contents, dict[str, Contents]]
"""What one rank has written: its own file, and by network its files of frozen parameters."""


class Saver:
    """Saves the checkpoints of one job. All ranks must construct it together, on the main thread.

    `save` may then run on any thread, but only on one at a time.
    """

    def __init__(self, config: Config, ranks: Ranks) -> None:
        self.config, self.ranks = config, WriterRanks(ranks)
        # Ranks of a killed job may still be writing, so each job's staging folders have a random suffix.
        self.job_id = ranks.gather(secrets.token_hex(4))[0]
        self.is_first_save = True
        self.frozen_files: dict[str, FrozenFiles] = {}
        """By network, the files that the next checkpoint links. Only rank 0 keeps this up to date."""

    def save(self, directory: CheckpointDir, snapshot: Snapshot) -> Path:
        """Write a checkpoint into `directory`, and return its path. All ranks must call it."""
        if self.is_first_save:
            folder, reset_nets = RunFolder(self.config.work_dir), self.config.resume.reset_nets
            self.frozen_files = find_earlier_files(folder, snapshot.frozen, reset_nets, self.ranks)
            self.is_first_save = False
        path = directory.path(snapshot.manifest.progress.step)
        staging = path.with_name(f".{path.name}.{self.job_id}")
        linked = self._on_all_ranks(path, staging, lambda: self._link_frozen_files(staging))[0]
        shares: list[Share] = []

        def write() -> Any:
            own, frozen = self._write_share(staging, snapshot, linked)
            shares.append((own, frozen))
            if self.ranks.is_first:  # It needs no message from itself, and its own would be the longest.
                return None
            return own.model_dump(), {net: contents.model_dump() for net, contents in frozen.items()}

        def commit() -> None:
            if self.ranks.is_first:
                for own, frozen in messages[1:]:
                    shares.append((Contents(**own), {net: Contents(**frozen[net]) for net in frozen}))
                self._commit(staging, directory, snapshot, shares, linked)

        messages = self._on_all_ranks(path, staging, write)
        self._on_all_ranks(path, staging, commit)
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
            self.ranks.gather(None)  # No rank may end the job before that is done.
            raise RunError(
                f"{path} was not saved, because {next(filter(None, failures))}. The earlier checkpoints are "
                "intact. Free some space or repair the disk, and run the same command to resume."
            )
        return list(results)

    def _link_frozen_files(self, staging: Path) -> list[str]:
        """Link the frozen parameters of an earlier checkpoint, and return for which networks. Rank 0 acts."""
        if not self.ranks.is_first:
            return []
        staging.mkdir(parents=True, exist_ok=True)
        return [net for net, files in self.frozen_files.items() if files.link_into(staging)]

    def _write_share(self, staging: Path, snapshot: Snapshot, linked: list[str]) -> Share:
        """Write this rank's file, and its frozen parameters of the networks that are not `linked`."""
        staging.mkdir(parents=True, exist_ok=True)
        frozen = {
            net: _write_file(staging / frozen_file_name(net, self.ranks.rank), ranges)
            for net, ranges in snapshot.frozen.items()
            if ranges and net not in linked
        }
        return _write_file(staging / f"rank_{self.ranks.rank:05d}.safetensors", snapshot.ranges), frozen

    def _commit(
        self,
        staging: Path,
        directory: CheckpointDir,
        snapshot: Snapshot,
        shares: list[Share],
        linked: list[str],
    ) -> None:
        """Add data.json and the manifest, and move the checkpoint into `directory`."""
        frozen = {net: self.frozen_files[net].contents for net in linked}
        for net in snapshot.frozen:
            if written := [by_net[net] for _, by_net in shares if net in by_net]:
                frozen[net] = _joined(written)
        whole = _joined([*(own for own, _ in shares), *frozen.values()])
        listed = {
            "files": whole.files | {DATA_FILE: write_synced(staging / DATA_FILE, [snapshot.listing])},
            "frozen": {net: list(contents.files) for net, contents in frozen.items()},
            "tensors": dict(sorted(whole.tensors.items())),
        }
        content = snapshot.manifest.model_copy(update=listed)
        write_synced(staging / manifest.NAME, [content.to_bytes()])
        directory.add(staging, content)
        # The next checkpoint links from this one, which is the last to be pruned.
        path = directory.path(content.progress.step)
        self.frozen_files = {net: FrozenFiles.in_folder(path, contents) for net, contents in frozen.items()}


def _write_file(path: Path, ranges: list[Range]) -> Contents:
    """Write one file of ranges. The file that holds the first element of a tensor describes that tensor."""
    tensors = {
        part.key: TensorEntry(shape=part.shape, dtype=DTYPE_NAMES[part.values.dtype])
        for part in ranges
        if part.start == 0
    }
    return Contents(files={path.name: write_ranges(path, ranges)}, tensors=tensors)


def _joined(parts: Iterable[Contents]) -> Contents:
    whole = Contents()
    for part in parts:
        whole.files |= part.files
        whole.tensors |= part.tensors
    return whole
