"""Keeps the checkpoint with the best value of the metric `evaluation.best` in the run's best/ folder.

There it is safe from `checkpoint.keep`, which prunes the regular checkpoints.
"""

import logging
import math
from pathlib import Path

from ds_train.checkpoint.folder import CheckpointDir, step_of
from ds_train.checkpoint.manifest import Best, read_manifest
from ds_train.config.workload import Workload
from ds_train.distributed.ranks import Ranks
from ds_train.task import Metrics

log = logging.getLogger(__name__)


class BestKeeper:
    """Tracks the best score so far, and keeps only the checkpoint that reached it."""

    def __init__(self, workload: Workload, directory: CheckpointDir, ranks: Ranks) -> None:
        self.metric = workload.config.evaluation.best
        # A metric is named like "val/psnr". The sign turns it into a score for which higher is better.
        self.sign = -1 if self.metric and workload.task.metrics[self.metric.partition("/")[2]] == "min" else 1
        self.directory, self.ranks = directory, ranks
        self.best: Best | None = None
        self.is_unsaved = False
        """Whether the current step is a new best, of which no snapshot has been taken yet."""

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

    def record_if_best(self, step: int, metrics: Metrics) -> None:
        """Record `metrics` if they beat the best so far. Step 0 never counts."""
        if not self.metric:
            return
        split = self.metric.partition("/")[0]
        if self.metric not in metrics and any(name.startswith(f"{split}/") for name in metrics):
            log.warning("This evaluation gives no %s, so it does not compete for best/.", self.metric)
        # All ranks use rank 0's value, since a task's summary may round differently on another node.
        value = self.ranks.gather(metrics[self.metric])[0] if self.metric in metrics and step else math.nan
        if math.isfinite(value) and (not self.best or self.sign * (value - self.best.value) > 0):
            self.best, self.is_unsaved = Best(metric=self.metric, value=value, step=step), True

    def replace_older(self, path: Path) -> None:
        """Announce the new best checkpoint at `path`, and discard the previous one."""
        log.info("Saved %s, the best by %s so far", path, self.metric)
        if self.ranks.is_first:
            self._keep_only(step_of(path))

    def _keep_only(self, step: int) -> None:
        for path in self.directory.own_newest_first():
            if path != self.directory.path(step):
                self.directory.discard(path)
