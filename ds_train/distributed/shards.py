"""One view of a network's state at every ZeRO stage: this rank's range of each flattened parameter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """Elements `start` to `stop` of a parameter, which lie at `offset` in master number `master`."""

    name: str
    start: int
    stop: int
    master: int
    offset: int

    def of(self, flats: Sequence[Tensor]) -> Tensor:
        """A view of it in the masters, or in tensors shaped like them: a moment, the EMA."""
        return self.within(flats[self.master])

    def within(self, flat: Tensor) -> Tensor:
        return flat.detach().view(-1)[self.offset : self.offset + self.stop - self.start]


@dataclass(frozen=True)
class Shards:
    masters: list[Tensor]
    """The fp32 tensors that the optimizer steps, and by which it keys its state."""
    pieces: list[Piece]
    publish: Callable[[], None]
    """Bring changed masters into the weights that the forward pass uses. All ranks must call it."""
    replicated: bool = False
    """Whether every rank has the same pieces, as at stage 0."""


def even_share(elements: int, rank: int, ranks: int) -> tuple[int, int]:
    """This rank's range of a tensor that all ranks have, so that each element is saved once."""
    return elements * rank // ranks, elements * (rank + 1) // ranks
