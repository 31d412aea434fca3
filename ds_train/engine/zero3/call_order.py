"""Refuses ranks that call different modules at ZeRO-3, before they hang in each other's collectives.

To ask all ranks before every call would be slow. They compare only the first call and the end of a forward
pass, as long as it repeats the one before. A rank that departs from that order says so in the job's store
and waits. If all depart, they compare each further call. If one has gone on, its watcher thread ends the job.
"""

import json
import time

import torch.distributed as dist

from ds_train.distributed import failure
from ds_train.distributed.ranks import Ranks
from ds_train.errors import UserError

END = "nothing more"
DEPARTURE, DEPARTURES = "ds_train/departure", "ds_train/departures"


class CallOrder:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.known: dict[str, list[str]] = {}
        """The calls of the latest forward pass of each kind, which were the same on all ranks."""
        self.kind, self.calls, self.has_departed = "", list[str](), False
        self.passes = self.departures = 0
        self.followed = (0, 0, self.calls)
        """The pass, and the position in its calls, that this rank last went by without asking the others."""
        if ranks.size > 1:
            failure.also_watch(self._check_departures)

    def begin(self, kind: str) -> None:
        """Start a forward pass. All ranks must give the same `kind`, so that they expect the same calls."""
        self.kind, self.calls, self.has_departed = kind, [], False
        self.passes += 1

    def agrees(self, call: str, *, may_differ_from_end: bool = True) -> bool:
        """Take note of a call, or of `END`. False says that some ranks call nothing at all in this pass."""
        if self.ranks.size == 1:
            return True
        position = len(self.calls)
        self.calls.append(call)
        is_known = self.known.get(self.kind, [])[position : position + 1] == [call]
        if position and not self.has_departed:
            if is_known:
                self.followed = (self.passes, position, self.calls)
                return self._finish(call)
            self._wait_for_all_to_depart(position, call)
        self.has_departed |= not is_known
        if len(set(self.ranks.numbers(hash((position, *call.encode()))))) == 1:
            return self._finish(call)
        positions, calls, lenient = zip(
            *self.ranks.gather([position, call, may_differ_from_end]), strict=True
        )
        if not any(positions) and len(set(calls) - {END}) == 1 and all(lenient):
            return False
        other = next(
            rank for rank, own in enumerate(calls) if (positions[rank], own) != (positions[0], calls[0])
        )
        raise different_branches(0, calls[0], other, calls[other])

    def _finish(self, call: str) -> bool:
        if call == END:
            self.known[self.kind] = self.calls
        return True

    def _wait_for_all_to_depart(self, position: int, call: str) -> None:
        """No collective may be used here, since another rank may be inside one of DeepSpeed's."""
        store = failure.job_store()
        self.departures += 1
        arrived = store.add(DEPARTURES, 1)
        while arrived < self.departures * self.ranks.size:
            store.set(DEPARTURE, json.dumps([self.passes, position, self.ranks.rank, call]))
            time.sleep(0.002)
            arrived = store.add(DEPARTURES, 0)

    def _check_departures(self, store: dist.Store) -> None:
        if store.check([DEPARTURE]):
            its_pass, its_position, rank, call = json.loads(store.get(DEPARTURE))
            own_pass, own_position, calls = self.followed
            if own_pass == its_pass and own_position >= its_position:
                raise different_branches(self.ranks.rank, calls[its_position], rank, call)


def different_branches(rank: int, call: str, other_rank: int, other_call: str) -> UserError:
    return UserError(
        f"The ranks took different branches of the network: rank {rank} needs {call} where rank {other_rank} "
        f"needs {other_call}. ZeRO-3 cannot train that. Set `data_dependent = True` on the module that "
        "chooses. If the loss chooses, run both ways and multiply one by zero. Or use engine.zero_stage=2."
    )
