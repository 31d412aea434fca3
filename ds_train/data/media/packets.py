"""Finds out which packet of a video holds which frame.

Frame counts and rates in headers are often wrong. Most files' timestamps are right, and reading them needs
no decoding. Where they are missing or suspect, or a trial contradicts them, the whole file is decoded once.
"""

import base64
import itertools
import zlib
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import av
import numpy as np
from av.container import InputContainer

from ds_train.data.media import truncation
from ds_train.data.media.containers import Stated, is_stream, open_video, stated_frames
from ds_train.data.media.recording import check_limits
from ds_train.data.media.size_headers import size_header
from ds_train.errors import Unreadable
from ds_train.storage.workers import report_alive

MISSING = -(2**62)
TRIAL_PACKETS = 10
JUMP_SECONDS = 10  # In a broadcast stream, players take a longer gap for a restarted clock.

PACKET = np.dtype([(name, np.int64) for name in ("pts", "dts", "duration", "pos", "size", "key", "hidden")])


class Key(NamedTuple):
    """A place where decoding can start. After a seek, `pos` and `size` tell its packet from the others."""

    frame: int
    packet: int
    pts: int
    dts: int
    pos: int
    size: int


@dataclass(frozen=True)
class PacketTable:
    packets: np.ndarray
    """For each frame in the order of display, its packet's number in the file."""
    microseconds: np.ndarray
    """When each frame appears, and at last when the video ends."""
    keys: np.ndarray
    """Rows of `Key`. The first is where the video begins."""

    def key(self, row: int) -> Key:
        return Key(*self.keys[row].tolist())

    def first(self, frames: int) -> "PacketTable":
        """Return the table of only so many frames."""
        return PacketTable(
            self.packets[:frames], self.microseconds[: frames + 1], self.keys[self.keys[:, 0] < frames]
        )

    def pack(self) -> list[str]:
        """The differences of these columns repeat, so that an hour of video takes some tens of kilobytes."""
        columns = self.packets, self.microseconds, self.keys.T.ravel()
        return [base64.b64encode(zlib.compress(np.diff(each, prepend=0).data)).decode() for each in columns]

    @classmethod
    def unpack(cls, packed: list[str]) -> "PacketTable":
        packets, times, keys = (
            np.frombuffer(zlib.decompress(base64.b64decode(each)), np.int64).cumsum() for each in packed
        )
        return cls(packets, times, keys.reshape(len(Key._fields), -1).T)


@dataclass(frozen=True)
class Listing:
    """What one pass over a file's packets finds."""

    packets: np.ndarray
    headers: dict[int, bytes]
    """The packets whose `size_header` differs from the one before, by their numbers."""
    is_cut: bool
    """Whether the file ends inside a packet."""
    last_is_torn: bool
    """Whether the video's last packet is known to be incomplete."""


@dataclass(frozen=True)
class Survey:
    table: PacketTable
    first: av.VideoFrame
    by_timestamps: bool
    reorder_depth: int
    listing: Listing
    stated: Stated


def video_packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    """Packets as they are numbered. An empty one only holds the last frame for longer."""
    for packet in container.demux(stream):
        if packet.size:
            report_alive()
            yield packet


def survey(path: Path) -> Survey:
    with open_video(path) as (container, stream):
        check_limits(path, stated_frames(stream), stream.width, stream.height)
        stated, listing = Stated.of(container, stream), _list_packets(path, container, stream)
        tick, rate = float(stream.time_base or 1), float(stream.guessed_rate or 25)
        packets, depth = listing.packets, stream.codec_context.reorder_depth
        steady = _clock_is_steady(packets, container, tick)
        start = int(packets["key"].argmax())  # A capture may begin with frames that nothing can decode.
        order = _order_by_timestamps(packets, start, stream) if steady else None

    if order is not None:
        end = max(start, int(order[0])) + TRIAL_PACKETS
        found, first = _order_by_decoding(path, start, end)
        if not np.array_equal(found, order[order < end]):
            order = None
    by_timestamps = order is not None
    if order is None:
        order, first = _order_by_decoding(path, start, len(packets))
    if first is None:
        raise Unreadable(path, "has no frame that can be decoded")
    times = _times(packets[order], tick, rate) if steady else np.arange(len(order) + 1) / rate
    table = PacketTable(order, np.rint(times * 1e6).astype(np.int64), _keys(packets, order, start))
    return Survey(table, first, by_timestamps, depth, listing, stated)


def _list_packets(path: Path, container: InputContainer, stream: av.VideoStream) -> Listing:
    rows, count, torn, last = array("q"), 0, False, None
    headers: dict[int, bytes] = {}
    codec, header = stream.codec_context.codec.canonical_name, b""
    ends: dict[int, int] = {}
    # A seek would miss a change of these. Only MP4's reader sends new parameters again.
    settings: list[Literal["palette", "new_extradata"]] = ["palette"]
    if "mp4" not in container.format.name:
        settings.append("new_extradata")
    changed = False
    for packet in container.demux():  # The sound too: a header's duration is that of the longest stream.
        pts, dts, duration = packet.pts, packet.dts, packet.duration or 0
        if (time := dts if pts is None else pts) is not None:
            ends[packet.stream_index] = max(time + duration, ends.get(packet.stream_index, MISSING))
        last = packet if packet.size else last
        if packet.size and packet.stream_index == stream.index:
            if packet.is_keyframe and (own := size_header(packet, codec)) not in (b"", header):
                header = headers[count] = own
            rows.extend(MISSING if each is None else each for each in (pts, dts, duration, packet.pos))
            changed = changed or (count > 0 and any(map(packet.has_sidedata, settings)))
            is_key = packet.is_keyframe and not changed
            rows.extend((packet.size, is_key, packet.is_discard))  # Edit lists discard.
            count, torn = count + 1, packet.is_corrupt
            check_limits(path, count, 0, 0)
            report_alive()
    if last is None or not count:
        raise Unreadable(path, "has no frames")
    end = max((time * (container.streams[each].time_base or 0) for each, time in ends.items()), default=0)
    if truncation.ends_before_its_stated_length(container, stream, float(end)):
        raise Unreadable(path, f"is cut short after {count - torn} frames. Copy it again, or remove it")
    is_cut = torn or truncation.ends_inside_a_packet(container, last)
    return Listing(np.frombuffer(rows, PACKET), headers, is_cut, torn)


def _clock_is_steady(packets: np.ndarray, container: InputContainer, tick: float) -> bool:
    """Recordings that were joined byte by byte each have a clock of their own."""
    steps = np.diff(packets["dts"][(packets["dts"] != MISSING) & (packets["hidden"] == 0)]) * tick
    return not (is_stream(container) and ((steps < 0) | (steps > JUMP_SECONDS)).any())


def _order_by_timestamps(packets: np.ndarray, start: int, stream: av.VideoStream) -> np.ndarray | None:
    pts = packets["pts"]
    shown = np.flatnonzero((np.arange(len(pts)) >= start) & (pts >= pts[start]) & (packets["hidden"] == 0))
    order = shown[pts[shown].argsort(kind="stable")]
    gaps = np.diff(pts[order]) * float(stream.time_base or 1)
    if (pts == MISSING).any() or not gaps.size:
        return None
    suspect = (
        # A frame that lasts no time is not shown, as VP8's reference frames are not.
        gaps.min() <= min(0.001, np.median(gaps) / 2)
        # The decoder reorders frames, but the timestamps do not: they are the order of decoding.
        or (stream.codec_context.has_b_frames and np.array_equal(order, shown))
        # MPEG-4 marks a dropped frame with a bare header, for which the decoder gives nothing.
        or (stream.codec_context.name == "mpeg4" and packets["size"].min() < 10)
    )
    return None if suspect else order


def _order_by_decoding(path: Path, start: int, end: int) -> tuple[np.ndarray, av.VideoFrame | None]:
    """The packets of that range that give a frame, in the order in which the frames come, and the first."""
    order: dict[int, None] = {}
    first = None
    with open_video(path) as (container, stream):
        numbered = itertools.islice(enumerate(video_packets(container, stream)), start, end)
        for number, packet in itertools.chain(numbered, [(end, None)]):
            if packet is not None:
                packet.pts = number  # The decoder hands it on to the frame.
            with suppress(av.InvalidDataError):  # Damage is reported by the read that meets it.
                for frame in stream.codec_context.decode(packet):
                    if frame.pts is not None:
                        order[frame.pts], first = None, first or frame
    return np.array(list(order), dtype=np.int64), first


def _times(shown: np.ndarray, tick: float, rate: float) -> np.ndarray:
    for clock in ("pts", "dts"):
        times = np.sort(shown[clock])
        if times[0] != MISSING and (gaps := np.diff(times)).all():
            # A stated duration belongs to a place in the file. Reordered, it says nothing of its frame.
            last = shown["duration"][-1] or (gaps[-1] if gaps.size else 1 / rate / tick)
            return np.append(times - times[0], times[-1] - times[0] + last) * tick
    # A program stream stamps only some frames, from which FFmpeg guesses too low a rate.
    stamped = np.flatnonzero(shown["pts"] != MISSING)
    times, firsts = np.unique(shown["pts"][stamped], return_index=True)
    if times.size > 1 and (counts := np.diff(stamped[firsts])).min() > 0:
        rate = float(np.median(counts / (np.diff(times) * tick)))
    return np.arange(len(shown) + 1) / rate


def _keys(packets: np.ndarray, order: np.ndarray, start: int) -> np.ndarray:
    _, kind, counts = np.unique(
        packets["pos"] * 65537 + packets["size"], return_inverse=True, return_counts=True
    )
    recognisable = (packets["pos"] != MISSING) & (counts[kind] == 1)
    frames = np.flatnonzero((packets["key"].astype(bool) & recognisable)[order] & (order > start))
    frames, numbers = np.append(0, frames), np.append(start, order[frames])
    return np.column_stack([frames, numbers, *(packets[name][numbers] for name in Key._fields[2:])])
