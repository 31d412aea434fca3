"""Lets an optimizer work on whole parameters, each on one rank, although the ranks hold only pieces."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ds_train.distributed.ranks import Ranks
from ds_train.distributed.shards import Shards


@dataclass(frozen=True)
class _Route:
    name: str
    master: int
    owner: int
    """The rank that works on it."""
    held: list[range]
    """Each rank's elements."""


class WholeMatrices:
    def __init__(
        self, shards: Shards, masters: Collection[int], shapes: Mapping[str, tuple[int, ...]], ranks: Ranks
    ) -> None:
        """For the parameters in these masters. All ranks must call it."""
        self.shapes, self.ranks, self.replicated = shapes, ranks, shards.replicated
        own = {
            each.name: (each.master, each.start, each.stop)
            for each in shards.pieces
            if each.master in masters
        }
        tables = ranks.gather(own)
        self.routes: list[_Route] = []
        load = [0] * ranks.size
        for name in shapes:
            if holders := [rank for rank, table in enumerate(tables) if name in table]:
                owner = min(holders, key=load.__getitem__)
                held = [range(*table[name][1:]) if name in table else range(0) for table in tables]
                load[owner] += held[holders[-1]].stop
                self.routes.append(_Route(name, tables[owner][name][0], owner, held))

    def apply(
        self,
        function: Callable[[Tensor], Tensor],
        masters: Collection[int],
        pieces: Mapping[str, Tensor],
        dtype: torch.dtype,
    ) -> dict[str, Tensor]:
        """This rank's pieces of `function(whole)`, for the parameters in these masters.

        All ranks must call it, also one that holds no piece of them.
        """
        me, everyone = self.ranks.rank, range(self.ranks.size)
        routes = [route for route in self.routes if route.master in masters]
        mine = [route for route in routes if route.owner == me]
        held = [[each for each in routes if each.owner == rank and each.held[me]] for rank in everyone]
        parts: list[Sequence[Tensor]]
        if self.replicated:
            parts = [[pieces[route.name].to(dtype) for route in mine]]
        else:
            outgoing = [[pieces[route.name] for route in share] for share in held]
            parts = self._exchange(
                outgoing, [[len(each.held[rank]) for each in mine] for rank in everyone], dtype
            )
        results = [
            function(torch.cat(column).view(self.shapes[route.name])).flatten()
            for route, column in zip(mine, zip(*parts, strict=True), strict=True)
        ]
        outgoing = [
            [
                whole[each.held[rank].start : each.held[rank].stop]
                for each, whole in zip(mine, results, strict=True)
            ]
            for rank in everyone
        ]
        returned = self._exchange(outgoing, [[len(each.held[me]) for each in share] for share in held], dtype)
        return {
            route.name: values
            for share, answers in zip(held, returned, strict=True)
            for route, values in zip(share, answers, strict=True)
        }

    def _exchange(
        self, outgoing: list[list[Tensor]], incoming: list[list[int]], dtype: torch.dtype
    ) -> list[Sequence[Tensor]]:
        """Send each rank its tensors, and get those of the given lengths from each, on the device."""
        nothing = torch.empty(0, dtype=dtype, device=self.ranks.device)
        sent = torch.cat([nothing, *(tensor.to(nothing) for share in outgoing for tensor in share)])
        received, totals = sent, [sum(lengths) for lengths in incoming]
        if self.ranks.size > 1:
            received = sent.new_empty(sum(totals))
            dist.all_to_all_single(received, sent, totals, [sum(map(len, share)) for share in outgoing])
        return [
            share.split(lengths) if lengths else []
            for share, lengths in zip(received.split(totals), incoming, strict=True)
        ]
