"""Saves a job's checkpoints: the regular ones, and the best by `evaluation.best`."""

import logging
from collections.abc import Mapping

from ds_train.checkpoint.best import BestKeeper
from ds_train.checkpoint.folder import RunFolder
from ds_train.checkpoint.manifest import Manifest, Progress
from ds_train.checkpoint.save import Saver, Snapshot
from ds_train.checkpoint.write import amend_progress
from ds_train.config.component import to_json
from ds_train.distributed.ranks import Ranks
from ds_train.engine.network import Network
from ds_train.engine.state.frozen import frozen_ranges
from ds_train.engine.state.saving import net_state, ranges_to_save
from ds_train.training.setup import Setup

log = logging.getLogger(__name__)


class Checkpointer:
    """Takes snapshots of the networks, and writes them. All ranks must make the same calls to it."""

    def __init__(self, setup: Setup, networks: Mapping[str, Network], ranks: Ranks) -> None:
        self.setup, self.config, self.networks, self.ranks = setup, setup.config, networks, ranks
        self.folder = RunFolder(setup.config.work_dir)
        self.saver = Saver(setup, ranks)
        self.best = BestKeeper(setup, self.folder.best, self.saver, ranks)

    def save(self, progress: Progress) -> None:
        """Save a checkpoint of this step, and delete old ones.

        If the step has one already, only its progress is updated: a checkpoint cannot be replaced atomically.
        """
        directory = self.folder.checkpoints
        path = directory.path(progress.step)
        if not self.ranks.gather_ints(path.exists())[0]:  # All follow what rank 0 sees.
            log.info("Saved %s", self.saver.save(directory, self.snapshot(progress)))
        elif self.ranks.is_first:
            amend_progress(path, progress)
        if self.ranks.is_first:
            directory.prune(self.config.checkpoint.keep)

    def save_best(self, progress: Progress) -> None:
        """Save this step as the best so far."""
        self.best.save(self.snapshot(progress))

    def snapshot(self, progress: Progress) -> Snapshot:
        """Collect this rank's part of a checkpoint. Its tensors are views, valid until the next step."""
        setup = self.setup
        nets = {
            net: net_state(
                network, self.config.optim.for_net(net).optimizer.type, setup.net_arguments.get(net)
            )
            for net, network in self.networks.items()
        }
        manifest = Manifest(
            progress=progress,
            nets=nets,
            config=to_json(self.config),
            predict_options=setup.predict_options,
            origin=setup.origin,
        )
        ranges = [part for network in self.networks.values() for part in ranges_to_save(network, self.ranks)]
        ranges += [part for network in self.networks.values() for part in frozen_ranges(network)]
        return Snapshot(ranges, manifest)
