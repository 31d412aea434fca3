"""Saves a checkpoint: every rank stages its own file, and rank 0 commits them together."""

import json
import secrets
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ds_train.checkpoint import manifest
from ds_train.checkpoint.folder import Shelf
from ds_train.checkpoint.manifest import FileEntry, Manifest, Progress, TensorEntry
from ds_train.checkpoint.stored import clips_of
from ds_train.checkpoint.write import Range, write_ranges, write_synced
from ds_train.config.component import to_json
from ds_train.data.tensor_files import DTYPE_NAMES
from ds_train.engine.network import Network
from ds_train.engine.plan import DATA_FILE, Plan
from ds_train.engine.ranks import Ranks
from ds_train.engine.state import net_state, own_ranges
from ds_train.errors import RunError


class Saver:
    def __init__(self, plan: Plan, networks: Sequence[Network], ranks: Ranks) -> None:
        self.plan = plan
        self.networks = networks
        self.ranks = ranks
        # Ranks of a killed job may still be writing, so each job stages under names of its own.
        self.job = ranks.gather(secrets.token_hex(4))[0]

    def save(self, shelf: Shelf, progress: Progress) -> Path:
        path = shelf.path(progress.step)
        staging = path.with_name(f".{path.name}.{self.job}")
        ranges = [each for network in self.networks for each in own_ranges(network, self.ranks)]
        shares = self._together(path, staging, lambda: self._write_own(staging, ranges))
        self._together(path, staging, lambda: self._commit(staging, shelf, progress, shares))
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

    def _commit(self, staging: Path, shelf: Shelf, progress: Progress, shares: list[Any]) -> None:
        if not self.ranks.is_first:
            return
        config = self.plan.config
        files = {_file_name(rank): FileEntry(**entry) for rank, (entry, _) in enumerate(shares)}
        data = json.dumps(self.plan.listing("train"), indent=0).encode()
        files[DATA_FILE] = write_synced(staging / DATA_FILE, [data])
        tensors = {
            key: TensorEntry(shape=each[0], dtype=each[1]) for _, own in shares for key, each in own.items()
        }
        nets = {
            net.name: net_state(network, config.optim.of(net.name).optimizer.type, net.argument)
            for net, network in zip(self.plan.nets, self.networks, strict=True)
        }
        options = clips_of(to_json(config), self.plan.task.options_from_data) | self.plan.predict_options
        content = Manifest(
            progress=progress,
            nets=nets,
            config=to_json(config),
            predict_options=options,
            origin=self.plan.origin,
            files=files,
            tensors=dict(sorted(tensors.items())),
        )
        write_synced(staging / manifest.NAME, [content.to_bytes()])
        shelf.add(staging, content)


def _file_name(rank: int) -> str:
    return f"rank_{rank:05d}.safetensors"
