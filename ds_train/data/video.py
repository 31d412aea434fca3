"""Reads the frames that a player shows, by index.

Frame counts and rates in headers are often wrong, and so are some files' timestamps. So the index comes
from the packets, and a read seeks to a key frame and counts decoded frames from there.
"""

import bisect
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from torch import Tensor

from ds_train.errors import UserError


@dataclass(frozen=True)
class VideoInfo:
    """`width` and `height` are as displayed. `fps` is the mean rate, and `duration` is in seconds."""

    frames: int
    width: int
    height: int
    fps: float
    duration: float


class _KeyFrame(NamedTuple):
    frame: int
    pts: int
    dts: int


@dataclass(frozen=True)
class _Index:
    info: VideoInfo
    quarter_turns: int
    key_frames: list[_KeyFrame]


def probe(path: str | os.PathLike[str]) -> VideoInfo:
    """The length, size and rate of a video file."""
    return _index(Path(path)).info


def read_frames(
    path: str | os.PathLike[str], indices: Sequence[int], *, size: tuple[int, int] | None = None
) -> Tensor:
    """Frames as uint8 RGB (T, H, W, 3), upright and with square pixels, resized to `size` (H, W) if given."""
    path, indices = Path(path), [int(each) for each in indices]
    index = _index(path)
    if outside := [each for each in indices if not 0 <= each < index.info.frames]:
        raise IndexError(f"{path} has frames 0 to {index.info.frames - 1}, and no frame {outside[0]}.")
    if not indices:
        return torch.empty(0, *(size or (index.info.height, index.info.width)), 3, dtype=torch.uint8)
    wanted = sorted(set(indices))
    pictures = dict(zip(wanted, _pictures(path, index, wanted, size), strict=True))
    return torch.from_numpy(np.stack([pictures[each] for each in indices]))


def iterate_frames(path: Path, size: tuple[int, int] | None = None) -> Iterator[Tensor]:
    """All frames in order, as `read_frames` gives them, with one in memory at a time."""
    index = _index(path)
    return map(torch.from_numpy, _pictures(path, index, range(index.info.frames), size))


def _pictures(
    path: Path, index: _Index, wanted: Sequence[int], size: tuple[int, int] | None
) -> Iterator[np.ndarray]:
    height, width = size or (index.info.height, index.info.width)
    if index.quarter_turns % 2:
        height, width = width, height
    scaler = VideoReformatter()  # PyAV's shared one may have threads, which a forked worker would wait for.
    for frame in _decode(path, index, wanted):
        picture = scaler.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
        yield np.rot90(picture, index.quarter_turns).copy()


@contextmanager
def _open(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    try:
        # An absolute path, so that FFmpeg never takes a name with a colon for a network address.
        with av.open(str(path.absolute()), metadata_errors="replace") as container:
            if not isinstance(stream := container.streams.best("video"), av.VideoStream):
                raise UserError(f"{path} has no video in it.")
            yield container, stream
    except av.FFmpegError as error:
        raise UserError(f"{path} cannot be read as a video: {error.strerror}.") from None


def _index(path: Path) -> _Index:
    try:
        status = path.stat()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    return _build_index(path.absolute(), status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=4096)
def _build_index(path: Path, *_version: int) -> _Index:
    times: list[int] = []
    keys, last_duration, cut_short, first = [], 0, False, None
    with _open(path) as (container, stream):
        for packet in container.demux(stream):
            if first is None:
                first = next(iter(packet.decode()), None)
            if packet.size and not packet.is_discard:  # An edit list discards what it trims.
                time = packet.dts if packet.pts is None else packet.pts
                times.append(len(times) if time is None else time)
                last_duration, cut_short = packet.duration or 0, packet.is_corrupt
                if packet.is_keyframe and packet.pts is not None:
                    keys.append((packet.pts, packet.pts if packet.dts is None else packet.dts))
        if first is None or not times:
            raise UserError(f"{path} has no frame that can be decoded.")
        if cut_short:
            raise UserError(
                f"{path} is cut short after {len(times) - 1} frames. Copy it again, or remove it."
            )
        width = round(first.width * (stream.sample_aspect_ratio or 1))
        time_base, rate = stream.time_base or Fraction(1), stream.guessed_rate or 25

    times.sort()
    duration = float((times[-1] - times[0] + last_duration) * time_base) or float(len(times) / rate)
    quarter_turns = round(first.rotation / 90) % 4
    width, height = (first.height, width) if quarter_turns % 2 else (width, first.height)
    key_frames = sorted(_KeyFrame(bisect.bisect_left(times, pts), pts, dts) for pts, dts in keys)
    info = VideoInfo(len(times), width, height, len(times) / duration, duration)
    return _Index(info, quarter_turns, key_frames)


def _decode(path: Path, index: _Index, wanted: Sequence[int]) -> Iterator[av.VideoFrame]:
    """The wanted frames, in order. It seeks wherever a key frame lies between it and the next one."""
    frames: Iterator[tuple[int, av.VideoFrame]] | None = None
    position = 0
    for number in wanted:
        before = bisect.bisect_right(index.key_frames, number, key=lambda key: key.frame)
        if before and index.key_frames[before - 1].frame > position:
            frames = _from_key_frame(path, index.key_frames[before - 1])
        frames = frames or _from_start(path)
        if (found := next((item for item in frames if item[0] == number), None)) is None:
            raise UserError(f"{path} ends before frame {number} of {index.info.frames}: it is damaged.")
        position = number + 1
        yield found[1]


def _from_start(path: Path) -> Iterator[tuple[int, av.VideoFrame]]:
    with _open(path) as (container, stream):
        yield from enumerate(container.decode(stream))


def _from_key_frame(path: Path, key: _KeyFrame) -> Iterator[tuple[int, av.VideoFrame]]:
    with _open(path) as (container, stream):
        # Some encoders name themselves only in the first packet, and the decoder is wrong without that.
        next(container.demux(stream)).decode()
        for time in (key.pts, key.dts):  # Containers differ in which of the two they seek by.
            container.seek(time, stream=stream)
            packets = container.demux(stream)
            start = next((each for each in packets if each.is_keyframe and (each.pts or 0) >= key.pts), None)
            if start is not None and start.pts == key.pts:
                frames = (frame for packet in itertools.chain([start], packets) for frame in packet.decode())
                # An open GOP begins with frames that are shown before its key frame.
                yield from enumerate(itertools.dropwhile(lambda each: not each.key_frame, frames), key.frame)
                return
    yield from _from_start(path)
