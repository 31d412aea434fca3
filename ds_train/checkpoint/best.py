"""Keeps the checkpoint with the best value of the metric `evaluation.best` in the run's best/ folder.

There it is safe from `checkpoint.keep`, which prunes the regular checkpoints.
"""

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
    """Tracks the best score so far, and saves the checkpoint that reached it."""

    def __init__(self, workload: Workload, directory: CheckpointDir, saver: Saver, ranks: Ranks) -> None:
        self.metric = workload.config.evaluation.best
        # A metric is named like "val/psnr". The sign turns it into a score for which higher is better.
        self.sign = -1 if self.metric and workload.task.metrics[self.metric.partition("/")[2]] == "min" else 1
        self.directory, self.saver, self.ranks = directory, saver, ranks
        self.best: Best | None = None

    def restore(self) -> None:
        """Restore the best score of the run's earlier jobs. All ranks call this, after `rewind`."""
        saved = self.ranks.gather(self._read_saved_best() if self.ranks.is_first else None)[0]
        self.best = Best(**saved) if saved else None

    def _read_saved_best(self) -> dict[str, object] | None:
        """Return the score of the newest checkpoint in best/, and discard the older best checkpoints.

        The resumed checkpoint also records a best score, but best/ may have been saved after it.
        """
        for path in self.directory.own_newest_first() if self.metric else []:
            if best := read_manifest(path).progress.best:
                self._keep_only(best.step)
                return best.model_dump()
        return None

    def record_if_best(self, step: int, metrics: Metrics) -> bool:
        """Return whether `metrics` beat the best so far, and if so record them. Step 0 never counts."""
        if not self.metric:
            return False
        split = self.metric.partition("/")[0]
        if self.metric not in metrics and any(name.startswith(f"{split}/") for name in metrics):
            log.warning("This evaluation gives no %s, so it does not compete for best/.", self.metric)
        # All ranks use rank 0's value, since a task's summary may round differently on another node.
        value = self.ranks.gather(metrics[self.metric])[0] if self.metric in metrics and step else math.nan
        if math.isfinite(value) and (not self.best or self.sign * (value - self.best.value) > 0):
            self.best = Best(metric=self.metric, value=value, step=step)
            return True
        return False

    def save(self, snapshot: Snapshot) -> None:
        """Save a new best checkpoint and discard the previous one. All ranks must call this."""
        log.info("Saved %s, the best by %s so far", self.saver.save(self.directory, snapshot), self.metric)
        if self.ranks.is_first:
            self._keep_only(snapshot.manifest.progress.step)

    def _keep_only(self, step: int) -> None:
        for path in self.directory.own_newest_first():
            if path != self.directory.path(step):
                self.directory.discard(path)
