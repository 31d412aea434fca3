"""Decodes chosen frames of a video, and as few others as it can.

Each packet is stamped with its frame's number, which the decoder hands on. So a frame is never known by
counting, and one that is lost or damaged cannot pass for another.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn, cast

import av
import numpy as np

from ds_train.data.media.containers import is_stream, open_video
from ds_train.data.media.packets import MISSING, Key, PacketTable, video_packets
from ds_train.errors import Unreadable

NO_FRAME = -1
CAN_SKIP = ("h264", "mpeg1video", "mpeg2video")
"""Their frames say whether others need them. HEVC's say so only for their own temporal layer."""


class _FalseStart(Exception):
    """Decoding cannot start at this key frame, though it may at an earlier one."""


class Decoder(ExitStack):
    """Leaving its context closes the file."""

    def __init__(
        self, path: Path, table: PacketTable, reorder_depth: int, may_skip: bool, codec: str | None = None
    ) -> None:
        """`codec` names a decoder to use instead of FFmpeg's choice."""
        super().__init__()
        self.codec = codec
        self.path, self.table, self.reorder_depth, self.may_skip = path, table, reorder_depth, may_skip
        # One entry beyond the last packet with a frame, for what may complete that frame.
        self.frame_of = np.full(table.packets.max() + 2, NO_FRAME)
        self.frame_of[table.packets] = np.arange(len(table.packets))
        self.is_open = False

    def frames(self, wanted: Sequence[int]) -> Iterator[av.VideoFrame]:
        """The frames with these rising numbers."""
        for row, numbers in self._runs(np.asarray(wanted)):
            for back in itertools.count():
                with suppress(_FalseStart):
                    yield from self._run(max(0, row + 1 - 2**back), numbers)
                    break

    def _runs(self, wanted: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Stretches to decode in one go, each with its row of `keys`. Between two, a seek saves work."""
        rows = np.searchsorted(self.table.keys[:, 0], wanted, side="right") - 1
        reached = np.maximum.accumulate(self.table.packets[wanted])
        cuts = np.flatnonzero(self.table.keys[rows[1:], 1] > reached[:-1] + 1) + 1
        return zip(rows[np.append(0, cuts)].tolist(), np.split(wanted, cuts), strict=True)

    def _run(self, row: int, wanted: np.ndarray) -> Iterator[av.VideoFrame]:
        key, done, started = self.table.key(row), 0, row == 0
        packets = self._seek(row) if row else self._from_start()
        try:
            for frame in self._decode(packets, key, wanted):
                if frame.pts is None or frame.pts < key.frame:  # An open GOP begins with such frames.
                    continue
                if frame.is_corrupt or frame.pts > wanted[done]:
                    break
                # Either it is a true key frame, or the decoder has held frames back until they were whole.
                if not (started := started or frame.key_frame or frame.pts > key.frame):
                    break
                if frame.pts == wanted[done]:
                    yield frame
                    if (done := done + 1) == len(wanted):
                        return
        except av.InvalidDataError:
            pass
        if not started:
            raise _FalseStart
        self._fail(f"is damaged at or just before frame {wanted[done]} of {len(self.table.packets)}")

    def _decode(self, packets: Iterator[av.Packet], key: Key, wanted: np.ndarray) -> Iterator[av.VideoFrame]:
        context, last = self.context, int(self.table.packets[wanted].max())
        last += int(self.frame_of[last + 1] == NO_FRAME)  # It may hold an interlaced frame's second field.
        labels = self.frame_of[key.packet : last + 1]
        spare = ~np.isin(labels, wanted) & (self.may_skip and context.name in CAN_SKIP)
        numbers = range(key.packet, last + 1)
        for number, label, is_spare, packet in zip(numbers, labels, spare, packets, strict=False):
            packet.pts = int(label)
            context.skip_frame = "NONREF" if is_spare else "DEFAULT"
            try:
                yield from context.decode(packet)
            except av.InvalidDataError:
                if number < len(self.frame_of) - 1:  # The one beyond all frames may be where a file was cut.
                    raise
        yield from context.decode(None)

    def _from_start(self) -> Iterator[av.Packet]:
        """Opens the file anew, since not every format can seek to its own beginning."""
        self.close()
        # The table holds what FFmpeg would otherwise decode several frames to find out.
        self.container, self.stream = self.enter_context(open_video(self.path, skip_frame="all"))
        self.context = self.stream.codec_context
        self.context.options.pop("skip_frame", None)
        if self.codec:
            usual, self.context = (
                self.context,
                cast(av.VideoCodecContext, av.CodecContext.create(self.codec, "r")),
            )
            self.context.options, self.context.thread_count = usual.options, 1
        self.context.reorder_depth = self.reorder_depth
        self.is_open, key = True, self.table.key(0)
        packets = itertools.islice(video_packets(self.container, self.stream), key.packet, None)
        if (first := next(packets, None)) is None or first.size != key.size:
            self._fail("has changed since it was indexed")
        self.first = first
        return itertools.chain([first], packets)

    def _seek(self, row: int) -> Iterator[av.Packet]:
        if not self.is_open:
            first = next(self._from_start())
            if (context := self.context).name == "h264":
                # x264 names its version only here, and files of old versions decode to garbage without it.
                context.skip_frame = "ALL"
                context.decode(first)
        key = self.table.key(row)
        for target, by_byte in self._seek_targets(key, self.table.key(row - 1)):
            with suppress(av.FFmpegError):
                self.container.seek(target, stream=self.stream, unsupported_byte_offset=by_byte)
                packets = video_packets(self.container, self.stream)
                found = next((each for each in packets if _reaches(each, key)), None)
                if found is not None and (found.pos, found.size) == (key.pos, key.size):
                    if self.first.has_sidedata("palette"):
                        found.set_sidedata(self.first.get_sidedata("palette"))
                    return itertools.chain([found], packets)
        raise _FalseStart

    def _seek_targets(self, key: Key, before: Key) -> list[tuple[int, bool]]:
        """Containers differ in which clock they seek by. Streams have no index, and go best by byte."""
        times = [(time, False) for time in (key.pts, key.dts, before.dts) if time != MISSING]
        places = [(place, True) for place in (key.pos, before.pos) if place != MISSING]
        return places + times if is_stream(self.container) else times + places

    def _fail(self, reason: str) -> NoReturn:
        raise Unreadable(self.path, reason)


def _reaches(packet: av.Packet, key: Key) -> bool:
    return (packet.pos or 0) > key.pos or (packet.pos, packet.size) == (key.pos, key.size)
