"""Deinterlaces frames, with one picture for each frame, at the time of its first field."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import av
import av.filter
import numpy as np

Parity = Literal["tff", "bff"]
PARITIES: dict[int, Parity] = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}
"""Which field comes first, by a stream's `field_order`. The other orders are progressive and unknown."""


def with_neighbours(wanted: Sequence[int], frames: int) -> list[int]:
    """Return the numbers of the frames that `deinterlaced` needs."""
    return np.unique((np.asarray(wanted)[:, None] + [-1, 0, 1]).clip(0, frames - 1)).tolist()


def deinterlaced(
    decoded: Iterable[av.VideoFrame], wanted: Sequence[int], parity: Parity | None
) -> Iterator[av.VideoFrame]:
    """Yield the wanted ones of the frames that `with_neighbours` names, which bear their numbers as `pts`.

    With a `parity` all count as interlaced, and without one those that are flagged.
    """
    numbers = set(wanted)
    padded = itertools.chain([None], decoded, [None])
    for (before, frame), (_, after) in itertools.pairwise(itertools.pairwise(padded)):
        if frame is not None and frame.pts in numbers:
            yield _filtered(before, frame, after, parity) if parity or frame.interlaced_frame else frame


def _filtered(
    before: av.VideoFrame | None, frame: av.VideoFrame, after: av.VideoFrame | None, parity: Parity | None
) -> av.VideoFrame:
    """Run a new filter over three frames. One that lived longer would remember how they were reached."""
    if min(frame.width, frame.height) < 8:  # The filter refuses such planes.
        return frame
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        time_base="1/25",
        colorspace=str(frame.colorspace),
        range=str(frame.color_range),
    )
    bwdif = graph.add("bwdif", mode="send_frame", parity=parity or "auto")
    graph.link_nodes(source, bwdif, graph.add("buffersink")).configure()
    earlier, later = ([near] if near and _layout(near) == _layout(frame) else [] for near in (before, after))
    for given in (*earlier, frame, *later, None):
        graph.vpush(given)
    if earlier:
        graph.vpull()
    return graph.vpull()


def _layout(frame: av.VideoFrame) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name
