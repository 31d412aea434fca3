"""Keeps the checkpoint with the best `evaluation.best` apart from those that are pruned."""

import logging
import math

from ds_train.checkpoint.folder import CheckpointDir
from ds_train.checkpoint.manifest import Best, read_manifest
from ds_train.checkpoint.save import Saver, Snapshot
from ds_train.config.workload import Workload
from ds_train.distributed.ranks import Ranks
from ds_train.task import Metrics

log = logging.getLogger(__name__)


class BestKeeper:
    def __init__(self, workload: Workload, directory: CheckpointDir, saver: Saver, ranks: Ranks) -> None:
        self.metric = workload.config.evaluation.best
        self.sign = -1 if self.metric and workload.task.metrics[self.metric.partition("/")[2]] == "min" else 1
        self.directory, self.saver, self.ranks = directory, saver, ranks
        self.best: Best | None = None

    def recall(self) -> None:
        """Take over the best of earlier jobs. All ranks call it, once the folder has been rewound."""
        kept = self.ranks.gather(self._kept() if self.ranks.is_first else None)[0]
        self.best = Best(**kept) if kept else None

    def _kept(self) -> dict[str, object] | None:
        """best/ may be ahead of the checkpoint that we resume from, so it has the last word."""
        for path in self.directory.own_newest_first() if self.metric else []:
            if best := read_manifest(path).progress.best:
                self._keep_only(best.step)
                return best.model_dump()
        return None

    def is_beaten(self, step: int, metrics: Metrics) -> bool:
        """Takes note of a new best. The weights before the first step do not compete."""
        split = f"{self.metric}".partition("/")[0]
        if self.metric not in metrics and any(name.startswith(f"{split}/") for name in metrics):
            log.warning("This evaluation gives no %s, so it does not compete for best/.", self.metric)
        # Rank 0 decides: a task's summary may round differently on another node.
        value = self.ranks.gather(metrics[self.metric])[0] if self.metric in metrics and step else math.nan
        if (
            self.metric
            and math.isfinite(value)
            and (not self.best or self.sign * (value - self.best.value) > 0)
        ):
            self.best = Best(metric=self.metric, value=value, step=step)
            return True
        return False

    def save(self, snapshot: Snapshot) -> None:
        log.info("Saved %s, the best by %s so far", self.saver.save(self.directory, snapshot), self.metric)
        if self.ranks.is_first:
            self._keep_only(snapshot.manifest.progress.step)

    def _keep_only(self, step: int) -> None:
        for path in self.directory.own_newest_first():
            if path != self.directory.path(step):
                self.directory.discard(path)
