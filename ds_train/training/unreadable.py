"""Names the samples that could not be read, and ends a run that has too many."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator

from ds_train.data.order import MicroBatch, TrainingOrder
from ds_train.distributed.ranks import Ranks
from ds_train.errors import UserError
from ds_train.task import Batch, Metrics

log = logging.getLogger(__name__)

AT_LEAST, AT_MOST = 100, 1000
"""How many of the latest samples the share is taken of. One failure among the first few tells nothing."""
LINES_SHOWN = 8


class Substitutions:
    """Of training samples. The ranks pool them only when they log or save, so that no step waits."""

    def __init__(self, order: TrainingOrder, share: float, ranks: Ranks, step: int) -> None:
        self.order, self.share, self.ranks, self.step = order, share, ranks, step
        self.pending: list[list[str]] = []
        self.recent: deque[tuple[int, list[str]]] = deque()
        """From each pooling to the next: the number of samples, and a message for each replaced one."""
        self.named: set[str] = set()

    def noted(self, batches: Iterable[tuple[MicroBatch, Batch]]) -> Iterator[tuple[MicroBatch, Batch]]:
        for micro_batch, batch in batches:
            self.pending += micro_batch.replaced.values()
            yield micro_batch, batch

    def pool(self, step: int) -> int:
        """How many samples all ranks have replaced since the last time."""
        replaced = [failures for share in self.ranks.gather(self.pending) for failures in share]
        self.recent.append((self.order.samples_in(range(self.step, step)), [each[0] for each in replaced]))
        self.pending, self.step = [], step
        while sum(count for count, _ in self.recent) - self.recent[0][0] >= AT_MOST:
            self.recent.popleft()
        for message in sorted({message for failures in replaced for message in failures} - self.named):
            log.warning("%s Another sample takes its place.", message)
            self.named.add(message)
        messages = [message for _, messages in self.recent for message in messages]
        _check_share(messages, sum(count for count, _ in self.recent), self.share, "training")
        return len(replaced)


def report_left_out(messages: list[str], samples: int, share: float) -> Metrics:
    """Of held-out samples: the metric that counts them, if there are any."""
    _check_share(messages, samples, 0 if len(messages) == samples else share, "held-out")
    for message in sorted(set(messages)):
        log.warning("%s The metrics leave that sample out.", message)
    return {"unreadable": len(messages)} if messages else {}


def _check_share(messages: list[str], samples: int, share: float, kind: str) -> None:
    if len(messages) > share * max(samples, AT_LEAST):
        lines = [
            f"{len(messages)} of the last {samples} {kind} samples could not be read, which is more than "
            "data.max_unreadable allows. Among them:",
            *list(dict.fromkeys(messages))[:LINES_SHOWN],
        ]
        raise UserError("\n  ".join(lines) + "\nFind such files with `ds-train scan`, or raise that share.")
