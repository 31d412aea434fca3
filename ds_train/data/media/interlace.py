"""Deinterlaces frames with FFmpeg's bwdif filter, the "Bob Weaver" deinterlacer.

An interlaced frame weaves together two fields, its even and its odd rows, which were captured at different
times. Each frame becomes one picture, at the time of its first field, so the number of frames stays the same.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import av
import av.filter
import numpy as np

Parity = Literal["tff", "bff"]
"""Which field was captured first: "top field first" or "bottom field first"."""
PARITIES: dict[int, Parity] = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}
"""The parity for each interlaced `field_order` of a stream. Other orders mean progressive or unknown."""


def with_neighbours(wanted: Sequence[int], frames: int) -> list[int]:
    """Return the wanted frame numbers and their neighbours, which `deinterlaced` needs too."""
    return np.unique((np.asarray(wanted)[:, None] + [-1, 0, 1]).clip(0, frames - 1)).tolist()


def deinterlaced(
    decoded: Iterable[av.VideoFrame], wanted: Sequence[int], parity: Parity | None
) -> Iterator[av.VideoFrame]:
    """Yield the wanted frames, deinterlaced.

    `decoded` has the frames that `with_neighbours` lists, each with its number as its `pts`. If `parity` is
    given, every frame counts as interlaced. Otherwise only flagged frames do.
    """
    numbers = set(wanted)
    padded = itertools.chain([None], decoded, [None])
    for (before, frame), (_, after) in itertools.pairwise(itertools.pairwise(padded)):
        if frame is not None and frame.pts in numbers:
            yield (_run_bwdif(before, frame, after, parity) if parity or frame.interlaced_frame else frame)


def _run_bwdif(
    before: av.VideoFrame | None, frame: av.VideoFrame, after: av.VideoFrame | None, parity: Parity | None
) -> av.VideoFrame:
    """Deinterlace `frame` with the help of its neighbours.

    Each call builds a new filter. A reused filter would remember earlier frames, so the result would
    depend on what was read before.
    """
    if min(frame.width, frame.height) < 8:  # The filter refuses such small frames.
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
    for input_frame in (*earlier, frame, *later, None):
        graph.vpush(input_frame)
    if earlier:  # The first output is then the earlier neighbour's.
        graph.vpull()
    return graph.vpull()


def _layout(frame: av.VideoFrame) -> tuple[int, int, str]:
    """Return a frame's size and pixel format, which a neighbour must share to be of use."""
    return frame.width, frame.height, frame.format.name
