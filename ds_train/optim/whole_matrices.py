"""Lets an optimizer compute on whole parameters, although each rank holds only pieces of them.

Each parameter is assigned to one rank, its owner. One all-to-all exchange brings the pieces to their owners,
which apply a function to the whole tensors. A second exchange returns the pieces of the results. Muon uses
this to orthogonalise each matrix once.

A piece is the part of a parameter that one rank holds, inside a flat fp32 tensor called a master (see
distributed/shards.py).
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ds_train.distributed.ranks import Ranks
from ds_train.distributed.shards import Shards


@dataclass(frozen=True)
class _Route:
    """Where the pieces of one parameter are, and which rank they are sent to."""

    name: str
    master: int
    """The index of the master that holds the parameter's pieces."""
    owner: int
    """The rank that assembles the parameter and computes on it."""
    elements: list[range]
    """For each rank, the elements of the flattened parameter that it holds."""


class WholeMatrices:
    """A plan of which rank assembles which parameter, and the exchanges that carry it out."""

    def __init__(
        self, shards: Shards, masters: Collection[int], shapes: Mapping[str, tuple[int, ...]], ranks: Ranks
    ) -> None:
        """Assign an owner to each parameter in the masters with these indices. All ranks must call this."""
        self.shapes, self.ranks, self.replicated = shapes, ranks, shards.replicated
        pieces = [piece for piece in shards.pieces if piece.master in masters]
        tables = ranks.gather({piece.name: (piece.master, piece.start, piece.stop) for piece in pieces})
        self.routes: list[_Route] = []
        load = [0] * ranks.size  # Each parameter goes to the holder that has the fewest elements to work on.
        for name in shapes:
            if holders := [rank for rank, table in enumerate(tables) if name in table]:
                owner = min(holders, key=load.__getitem__)
                elements = [range(*table[name][1:]) if name in table else range(0) for table in tables]
                load[owner] += elements[holders[-1]].stop
                self.routes.append(_Route(name, tables[owner][name][0], owner, elements))

    def apply(
        self,
        function: Callable[[Tensor], Tensor],
        masters: Collection[int],
        pieces: Mapping[str, Tensor],
        dtype: torch.dtype,
    ) -> dict[str, Tensor]:
        """Return this rank's pieces of `function(whole tensor)`, for each parameter in these masters.

        `pieces` has this rank's flat part of each input, by the parameter's name. They travel as `dtype`. All
        ranks must call this, even one that holds no piece.
        """
        me, everyone = self.ranks.rank, range(self.ranks.size)
        routes = [route for route in self.routes if route.master in masters]
        owned = [route for route in routes if route.owner == me]
        held = [route for route in routes if route.elements[me]]
        held_by_owner = [[route for route in held if route.owner == rank] for rank in everyone]

        # Each rank sends its pieces to their owners. With replicated shards the owners have them already.
        parts: list[Sequence[Tensor]]
        if self.replicated:
            parts = [[pieces[route.name].to(dtype) for route in owned]]
        else:
            outgoing = [[pieces[route.name] for route in share] for share in held_by_owner]
            lengths = [[len(route.elements[rank]) for route in owned] for rank in everyone]
            parts = self._exchange(outgoing, lengths, dtype)

        # Each owner computes on its whole parameters, and cuts the results up as the parameters are cut.
        outgoing = [[] for _ in everyone]
        for route, its_parts in zip(owned, zip(*parts, strict=True), strict=True):
            result = function(torch.cat(its_parts).view(self.shapes[route.name])).flatten()
            for rank, elements in enumerate(route.elements):
                outgoing[rank].append(result[elements.start : elements.stop])

        # The owners send the pieces of the results back.
        lengths = [[len(route.elements[me]) for route in share] for share in held_by_owner]
        returned = self._exchange(outgoing, lengths, dtype)
        return {
            route.name: values
            for share, answers in zip(held_by_owner, returned, strict=True)
            for route, values in zip(share, answers, strict=True)
        }

    def _exchange(
        self, outgoing: list[list[Tensor]], incoming_lengths: list[list[int]], dtype: torch.dtype
    ) -> list[Sequence[Tensor]]:
        """Send `outgoing[rank]` to each rank, and return the tensors that each sent here, on the device."""
        empty = torch.empty(0, dtype=dtype, device=self.ranks.device)
        sent = torch.cat([empty, *(tensor.to(empty) for share in outgoing for tensor in share)])
        received, totals = sent, [sum(lengths) for lengths in incoming_lengths]
        if self.ranks.size > 1:
            received = sent.new_empty(sum(totals))
            dist.all_to_all_single(received, sent, totals, [sum(map(len, share)) for share in outgoing])
        return [
            share.split(lengths) if lengths else []
            for share, lengths in zip(received.split(totals), incoming_lengths, strict=True)
        ]
