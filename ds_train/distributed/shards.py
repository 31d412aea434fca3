"""Describes which part of each parameter this rank owns, in the same way at every ZeRO stage.

ZeRO saves memory by splitting, or sharding, a network's training state over the ranks:

    stage 0    nothing is sharded
    stage 1    the optimizer's state is
    stage 2    the gradients are too
    stage 3    the weights are too, and are gathered when a module needs them

The optimizer therefore does not update the module's parameters. It updates "masters": flat fp32 tensors, in
which this rank's pieces of many parameters lie end to end. After each step DeepSpeed copies the masters into
the weights that the forward pass uses, which may be in half precision. At stage 0 the masters are simply the
parameters.

The moving average of the weights (EMA), the Muon optimizer and checkpoints work on this description, so they
need not know how a stage lays things out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """The part of one parameter that this rank owns.

    It is elements `start:stop` of the flattened parameter `name`, and begins at `offset` in
    `Shards.masters[master]`.
    """

    name: str
    start: int
    stop: int
    master: int
    offset: int

    def of(self, flats: Sequence[Tensor]) -> Tensor:
        """Return a view of this piece in the masters, or in a list laid out like them, such as the EMA."""
        return self.within(flats[self.master])

    def within(self, flat: Tensor) -> Tensor:
        """Return a view of this piece in its own master, or in one tensor laid out like it."""
        return flat.detach().view(-1)[self.offset : self.offset + self.stop - self.start]


@dataclass(frozen=True)
class Shards:
    """This rank's masters for one network, and the pieces of parameters that they hold."""

    masters: list[Tensor]
    """The fp32 tensors that the optimizer updates, and by which it keys its state."""
    pieces: list[Piece]
    publish: Callable[[], None]
    """Copies changed masters into the weights that the forward pass uses. All ranks must call it."""
    replicated: bool = False
    """Whether every rank has the same pieces, as at stage 0."""


def even_share(elements: int, rank: int, ranks: int) -> tuple[int, int]:
    """Return the start and stop of this rank's part, when `elements` are split evenly over the ranks.

    A tensor that all ranks hold is saved in such parts, so that each element is written once.
    """
    return elements * rank // ranks, elements * (rank + 1) // ranks
