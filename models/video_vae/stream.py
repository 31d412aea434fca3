"""What causal layers carry from one chunk of a video to the next."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Stream:
    """A chunk's place in its video. The default is a whole video, for which nothing is kept."""

    first: bool = True
    last: bool = True
    memory: dict[object, Tensor] | None = None

    def recall(self, owner: object) -> Tensor | None:
        return None if self.memory is None else self.memory.pop(owner, None)

    def remember(self, owner: object, frames: Tensor) -> None:
        if self.memory is not None and not self.last:
            self.memory[owner] = frames.clone()  # A view would keep the whole chunk alive.

    def delay(self, owner: object, frames: Tensor, count: int) -> Tensor:
        """Queue `frames` (B, T, ...) and take the oldest `count`, for a branch that runs ahead."""
        if (waiting := self.recall(owner)) is not None:
            frames = torch.cat([waiting, frames], dim=1)
        self.remember(owner, frames[:, count:])
        return frames[:, :count]


WHOLE = Stream()


def streamed(chunks: Iterable[Tensor]) -> Iterator[tuple[Tensor, Stream]]:
    """The chunks of one video, each with its place. It reads one ahead, to know which is the last."""
    memory: dict[object, Tensor] = {}
    remaining = iter(chunks)
    chunk, first = next(remaining, None), True
    while chunk is not None:
        following = next(remaining, None)
        yield chunk, Stream(first, following is None, memory)
        chunk, first = following, False
