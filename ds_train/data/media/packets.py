"""Builds the table that says which packet of a video file holds which frame.

A packet is the compressed data of one frame. Packets are stored in the order of decoding, which can differ
from the order of display. Each may have a timestamp for its display (`pts`) and one for its decoding (`dts`),
counted in ticks of the stream's time base.

Frame counts and rates in headers are often wrong. Most files' timestamps are right, and reading them needs no
decoding. If they are missing or suspect, or a short trial decode contradicts them, the whole file is decoded
once.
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
from ds_train.data.media.containers import VideoMetadata, is_headerless, open_video, stated_frames
from ds_train.data.media.recording import check_limits
from ds_train.data.media.size_headers import size_header
from ds_train.errors import Unreadable
from ds_train.storage.workers import report_alive

MISSING = -(2**62)
"""Stands for a timestamp or byte position that a packet lacks."""
TRIAL_PACKETS = 10  # The trial decode covers this many packets.
MAX_GAP_SECONDS = 10  # In a broadcast stream, players take a longer gap for a restarted clock.

PACKET = np.dtype([(name, np.int64) for name in ("pts", "dts", "duration", "pos", "size", "key", "hidden")])
"""One packet's row. `pos` is its byte position, `key` marks a key frame, and `hidden` a frame not to show."""


class KeyFrame(NamedTuple):
    """A key frame, at which decoding can start. After a seek, `pos` and `size` identify its packet."""

    frame: int
    """Its number in the order of display."""
    packet: int
    """Its packet's number in the file. The remaining fields are from that packet's `PACKET` row."""
    pts: int
    dts: int
    pos: int
    size: int


@dataclass(frozen=True)
class PacketTable:
    """Each frame's packet and time, and the key frames of a video."""

    packets: np.ndarray
    """For each frame in the order of display, its packet's number in the file."""
    microseconds: np.ndarray
    """When each frame appears, followed by when the video ends."""
    keys: np.ndarray
    """One row for each key frame, with the fields of `KeyFrame`. The first is where the video begins."""

    def key(self, row: int) -> KeyFrame:
        return KeyFrame(*self.keys[row].tolist())

    def first(self, frames: int) -> "PacketTable":
        """Return the table of the first `frames` frames."""
        keys = self.keys[self.keys[:, 0] < frames]
        return PacketTable(self.packets[:frames], self.microseconds[: frames + 1], keys)

    def pack(self) -> list[str]:
        """Compress the table into three strings, for the index cache.

        The differences within each column repeat, so an hour of video takes some tens of kilobytes.
        """
        columns = self.packets, self.microseconds, self.keys.T.ravel()
        deltas = (np.diff(column, prepend=0) for column in columns)
        return [base64.b64encode(zlib.compress(delta.data)).decode() for delta in deltas]

    @classmethod
    def unpack(cls, packed: list[str]) -> "PacketTable":
        """Restore a table from the result of `pack`."""
        deltas = (np.frombuffer(zlib.decompress(base64.b64decode(text)), np.int64) for text in packed)
        packets, times, keys = (delta.cumsum() for delta in deltas)
        return cls(packets, times, keys.reshape(len(KeyFrame._fields), -1).T)


@dataclass(frozen=True)
class PacketScan:
    """The result of one pass over a file's packets, without decoding."""

    packets: np.ndarray
    """A `PACKET` row for each video packet, in the file's order."""
    headers: dict[int, bytes]
    """Each `size_header` that differs from the previous header, by the number of its packet."""
    is_truncated: bool
    """Whether the file ends inside a packet."""
    last_is_incomplete: bool
    """Whether the video's last packet is known to be incomplete."""


@dataclass(frozen=True)
class VideoAnalysis:
    """Everything that `analyse_video` finds out about a video file."""

    table: PacketTable
    first_frame: av.VideoFrame
    by_timestamps: bool
    """True if the order of the frames comes from timestamps, and False if from decoding the file."""
    reorder_depth: int
    """How many frames the decoder holds back to put them in the order of display."""
    scan: PacketScan
    metadata: VideoMetadata


def video_packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    """Yield the packets that the table numbers. Empty packets only prolong a frame, and are skipped."""
    for packet in container.demux(stream):
        if packet.size:
            report_alive()
            yield packet


def analyse_video(path: Path) -> VideoAnalysis:
    """Find the order, times and key frames of a video's frames, or raise `Unreadable`."""
    with open_video(path) as (container, stream):
        check_limits(path, stated_frames(stream), stream.width, stream.height)
        metadata, scan = VideoMetadata.of(container, stream), _scan_packets(path, container, stream)
        tick, rate = float(stream.time_base or 1), float(stream.guessed_rate or 25)
        packets, reorder_depth = scan.packets, stream.codec_context.reorder_depth
        is_steady = _clock_is_steady(packets, container, tick)
        start = int(packets["key"].argmax())  # A capture may begin with frames that nothing can decode.
        order = _order_by_timestamps(packets, start, stream) if is_steady else None

    if order is not None:  # The timestamps are trusted only if decoding the first packets confirms them.
        end = max(start, int(order[0])) + TRIAL_PACKETS
        decoded_order, first_frame = _order_by_decoding(path, start, end)
        if not np.array_equal(decoded_order, order[order < end]):
            order = None
    by_timestamps = order is not None
    if order is None:
        order, first_frame = _order_by_decoding(path, start, len(packets))
    if first_frame is None:
        raise Unreadable(path, "has no frame that can be decoded")
    times = _frame_times(packets[order], tick, rate) if is_steady else np.arange(len(order) + 1) / rate
    table = PacketTable(order, np.rint(times * 1e6).astype(np.int64), _key_frames(packets, order, start))
    return VideoAnalysis(table, first_frame, by_timestamps, reorder_depth, scan, metadata)


def _scan_packets(path: Path, container: InputContainer, stream: av.VideoStream) -> PacketScan:
    """Read all packets without decoding them. Raise `Unreadable` if the header promises more."""
    rows, count, is_incomplete, last_packet = array("q"), 0, False, None
    headers: dict[int, bytes] = {}
    codec, header = stream.codec_context.codec.canonical_name, b""
    end_ticks: dict[int, int] = {}  # This maps each stream's index to the time at which it ends.
    # A seek would skip a packet that changes the palette or the codec's parameters, so no packet from such a
    # change on counts as a key frame. Only the MP4 demuxer sends new parameters again after a seek.
    change_markers: list[Literal["palette", "new_extradata"]] = ["palette"]
    if "mp4" not in container.format.name:
        change_markers.append("new_extradata")
    has_changed = False
    # Audio is read too, because the duration in a header is that of the longest stream.
    for packet in container.demux():
        pts, dts, duration = packet.pts, packet.dts, packet.duration or 0
        if (time := dts if pts is None else pts) is not None:
            end_ticks[packet.stream_index] = max(time + duration, end_ticks.get(packet.stream_index, MISSING))
        if not packet.size:
            continue
        last_packet = packet
        if packet.stream_index == stream.index:
            if packet.is_keyframe and (new_header := size_header(packet, codec)) not in (b"", header):
                header = headers[count] = new_header
            rows.extend(MISSING if value is None else value for value in (pts, dts, duration, packet.pos))
            has_changed = has_changed or (count > 0 and any(map(packet.has_sidedata, change_markers)))
            # An edit list, which trims an MP4 file without encoding it again, hides frames by `is_discard`.
            rows.extend((packet.size, packet.is_keyframe and not has_changed, packet.is_discard))
            count, is_incomplete = count + 1, packet.is_corrupt
            check_limits(path, count, 0, 0)
            report_alive()
    if last_packet is None or not count:
        raise Unreadable(path, "has no frames")
    end_seconds = (time * (container.streams[index].time_base or 0) for index, time in end_ticks.items())
    if truncation.ends_before_its_stated_length(container, stream, float(max(end_seconds, default=0))):
        raise Unreadable(
            path, f"is cut short after {count - is_incomplete} frames. Copy it again, or remove it"
        )
    is_truncated = is_incomplete or truncation.ends_inside_a_packet(container, last_packet)
    return PacketScan(np.frombuffer(rows, PACKET), headers, is_truncated, is_incomplete)


def _clock_is_steady(packets: np.ndarray, container: InputContainer, tick: float) -> bool:
    """Tell whether the timestamps are continuous. Concatenated streams each have their own clock."""
    steps = np.diff(packets["dts"][(packets["dts"] != MISSING) & (packets["hidden"] == 0)]) * tick
    return not (is_headerless(container) and ((steps < 0) | (steps > MAX_GAP_SECONDS)).any())


def _order_by_timestamps(packets: np.ndarray, start: int, stream: av.VideoStream) -> np.ndarray | None:
    """Return the packets' numbers in order of display, or None if the timestamps are unreliable."""
    pts = packets["pts"]
    shown = np.flatnonzero((np.arange(len(pts)) >= start) & (pts >= pts[start]) & (packets["hidden"] == 0))
    order = shown[pts[shown].argsort(kind="stable")]
    gaps = np.diff(pts[order]) * float(stream.time_base or 1)
    if (pts == MISSING).any() or not gaps.size:
        return None
    is_suspect = (
        # A frame that lasts no time, such as a reference frame of VP8, is never shown.
        gaps.min() <= min(0.001, np.median(gaps) / 2)
        # The codec reorders frames but the timestamps only rise, so they give the decoding order.
        or (stream.codec_context.has_b_frames and np.array_equal(order, shown))
        # MPEG-4 marks a dropped frame with a bare header, for which the decoder gives nothing.
        or (stream.codec_context.name == "mpeg4" and packets["size"].min() < 10)
    )
    return None if is_suspect else order


def _order_by_decoding(path: Path, start: int, end: int) -> tuple[np.ndarray, av.VideoFrame | None]:
    """Decode the packets from `start` to `end`, to find the order of display.

    Return the numbers of the packets that gave a frame, in the order in which the frames came, and the first
    frame.
    """
    order: dict[int, None] = {}  # This serves as an ordered set.
    first = None
    with open_video(path) as (container, stream):
        numbered = itertools.islice(enumerate(video_packets(container, stream)), start, end)
        for number, packet in itertools.chain(numbered, [(end, None)]):
            if packet is not None:
                packet.pts = number  # The decoder copies `pts` to the frame.
            with suppress(av.InvalidDataError):  # Damage is reported later, when that frame is read.
                for frame in stream.codec_context.decode(packet):
                    if frame.pts is not None:
                        order[frame.pts] = None
                        first = first or frame
    return np.array(list(order), dtype=np.int64), first


def _frame_times(shown: np.ndarray, tick: float, rate: float) -> np.ndarray:
    """Return the second at which each frame appears, followed by the video's end.

    `shown` has the frames' packets in order of display, and `tick` is the seconds per timestamp unit. Without
    complete timestamps, the frames are spaced evenly.
    """
    for clock in ("pts", "dts"):
        times = np.sort(shown[clock])
        if times[0] != MISSING and (gaps := np.diff(times)).all():
            # A stated duration belongs to a place in the file, so it may not be that of a reordered frame.
            last = shown["duration"][-1] or (gaps[-1] if gaps.size else 1 / rate / tick)
            return np.append(times - times[0], times[-1] - times[0] + last) * tick
    # An MPEG program stream has timestamps on only some frames, so FFmpeg guesses too low a rate.
    stamped = np.flatnonzero(shown["pts"] != MISSING)
    times, firsts = np.unique(shown["pts"][stamped], return_index=True)
    if times.size > 1 and (counts := np.diff(stamped[firsts])).min() > 0:
        rate = float(np.median(counts / (np.diff(times) * tick)))
    return np.arange(len(shown) + 1) / rate


def _key_frames(packets: np.ndarray, order: np.ndarray, start: int) -> np.ndarray:
    """Return `PacketTable.keys`: the start, and each key frame that a seek can identify uniquely."""
    # A signature combines a packet's position and size into one number.
    signatures = packets["pos"] * 65537 + packets["size"]
    _, signature_index, counts = np.unique(signatures, return_inverse=True, return_counts=True)
    recognisable = (packets["pos"] != MISSING) & (counts[signature_index] == 1)
    frames = np.flatnonzero((packets["key"].astype(bool) & recognisable)[order] & (order > start))
    frames, numbers = np.append(0, frames), np.append(start, order[frames])
    return np.column_stack([frames, numbers, *(packets[name][numbers] for name in KeyFrame._fields[2:])])
