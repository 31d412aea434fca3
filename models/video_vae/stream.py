"""Carries the state of causal layers from one chunk of a video to the next.

A causal layer looks only at the current and earlier frames. So a long video can be processed in chunks, if
each layer keeps the last few frames of its input for the next chunk.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Stream:
    """Says whether a chunk is its video's first or last, and holds the frames that layers keep.

    The default describes a whole video in one piece, for which nothing is kept.
    """

    first: bool = True
    last: bool = True
    memory: dict[object, Tensor] | None = None
    """The cached frames by their owner, usually a layer. All chunks of a video share this dict."""

    def pop_cached(self, owner: object) -> Tensor | None:
        """Remove and return the frames that `owner` cached in the previous chunk, if any."""
        return None if self.memory is None else self.memory.pop(owner, None)

    def cache(self, owner: object, frames: Tensor) -> None:
        """Cache frames for the next chunk, if there is one."""
        if self.memory is not None and not self.last:
            self.memory[owner] = frames.clone()  # A view would keep the whole chunk alive.

    def delay(self, owner: object, frames: Tensor, count: int) -> Tensor:
        """Queue `frames` (B, T, ...) and return the oldest `count`, to hold back a branch that runs ahead."""
        if (waiting := self.pop_cached(owner)) is not None:
            frames = torch.cat([waiting, frames], dim=1)
        self.cache(owner, frames[:, count:])
        return frames[:, :count]


WHOLE_VIDEO = Stream()


def with_streams(chunks: Iterable[Tensor]) -> Iterator[tuple[Tensor, Stream]]:
    """Yield each chunk of one video with its `Stream`. It reads one ahead, to know which is the last."""
    memory: dict[object, Tensor] = {}
    remaining = iter(chunks)
    chunk, first = next(remaining, None), True
    while chunk is not None:
        following = next(remaining, None)
        yield chunk, Stream(first, following is None, memory)
        chunk, first = following, False
