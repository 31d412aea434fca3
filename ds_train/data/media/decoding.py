"""Decodes chosen frames of a video, and as few other frames as it can.

It seeks to the key frame before the wanted frames and decodes from there, guided by the `PacketTable`. Each
packet's timestamp (`pts`) is overwritten with its frame's number, which the decoder copies to the frame. So
frames are never identified by counting, and a lost or damaged frame cannot be mistaken for another.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import cast

import av
import numpy as np
from av import Packet, VideoFrame

from ds_train.data.media.containers import is_headerless, open_video
from ds_train.data.media.packets import MISSING, KeyFrame, PacketTable, video_packets
from ds_train.errors import Unreadable

NO_FRAME = -1  # This is the frame number of a packet that gives no frame.
SKIPPABLE_CODECS = ("h264", "mpeg1video", "mpeg2video")
"""The codecs whose frames say whether other frames refer to them, so that the rest can be skipped.

HEVC's frames say so only for their own temporal layer.
"""


class _UnusableKeyFrame(Exception):
    """Decoding cannot start at this key frame, though it may at an earlier key frame."""


class Decoder(ExitStack):
    """A reader of one video's frames by number. Use it in a `with` block, which closes the file."""

    def __init__(
        self, path: Path, table: PacketTable, reorder_depth: int, may_skip: bool, codec: str | None = None
    ) -> None:
        """Prepare to decode, without opening the file yet.

        `may_skip` allows skipping unwanted frames that no other frame refers to. `codec` names a decoder to
        use instead of FFmpeg's choice.
        """
        super().__init__()
        self.codec = codec
        self.path, self.table, self.reorder_depth, self.may_skip = path, table, reorder_depth, may_skip
        # This maps a packet's number to its frame's. It has one more entry, for a packet that may complete
        # the last frame.
        self.frame_of = np.full(table.packets.max() + 2, NO_FRAME)
        self.frame_of[table.packets] = np.arange(len(table.packets))
        self.is_open = False

    def frames(self, wanted: Sequence[int]) -> Iterator[VideoFrame]:
        """Yield the frames with these numbers, which must be increasing."""
        for row, numbers in self._split_into_runs(np.asarray(wanted)):
            for retry in itertools.count():  # Each retry starts further back: by 1, 3, 7, ... key frames.
                with suppress(_UnusableKeyFrame):
                    yield from self._decode_run(max(0, row + 1 - 2**retry), numbers)
                    break

    def _split_into_runs(self, wanted: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Split the wanted frames into runs that need no seek, each with its row of `table.keys`.

        A new run begins wherever a seek saves decoding.
        """
        rows = np.searchsorted(self.table.keys[:, 0], wanted, side="right") - 1
        last_packets = np.maximum.accumulate(self.table.packets[wanted])
        # Columns 0 and 1 of `keys` are a key frame's frame number and packet number.
        run_starts = np.flatnonzero(self.table.keys[rows[1:], 1] > last_packets[:-1] + 1) + 1
        return zip(rows[np.append(0, run_starts)].tolist(), np.split(wanted, run_starts), strict=True)

    def _decode_run(self, row: int, wanted: np.ndarray) -> Iterator[VideoFrame]:
        """Yield the wanted frames, decoding from the key frame in this row of `table.keys`.

        Raise `_UnusableKeyFrame` if decoding cannot start there, and `Unreadable` if a frame is damaged.
        """
        key, done, is_good_start = self.table.key(row), 0, row == 0
        packets = self._seek(row) if row else self._from_start()
        try:
            for frame in self._decode(packets, key, wanted):
                # Frames stored after a key frame may be shown before it (an "open group of pictures").
                if frame.pts is None or frame.pts < key.frame:
                    continue
                if frame.is_corrupt or frame.pts > wanted[done]:
                    break
                # The start is good if it is a true key frame, or if the decoder has held frames back until
                # they were complete.
                is_good_start = is_good_start or frame.key_frame or frame.pts > key.frame
                if not is_good_start:
                    break
                if frame.pts == wanted[done]:
                    yield frame
                    if (done := done + 1) == len(wanted):
                        return
        except av.InvalidDataError:
            pass
        if not is_good_start:
            raise _UnusableKeyFrame
        total = len(self.table.packets)
        raise Unreadable(self.path, f"is damaged at or just before frame {wanted[done]} of {total}")

    def _decode(self, packets: Iterator[Packet], key: KeyFrame, wanted: np.ndarray) -> Iterator[VideoFrame]:
        """Feed the decoder from `key` to the last wanted packet, and yield every frame that it gives."""
        context, last = self.context, int(self.table.packets[wanted].max())
        # The next packet may hold the second field of an interlaced frame.
        last += int(self.frame_of[last + 1] == NO_FRAME)
        # Each packet is stamped with the number of its frame.
        stamps = self.frame_of[key.packet : last + 1]
        skippable = ~np.isin(stamps, wanted) & (self.may_skip and context.name in SKIPPABLE_CODECS)
        numbers = range(key.packet, last + 1)
        for number, stamp, skip, packet in zip(numbers, stamps, skippable, packets, strict=False):
            packet.pts = int(stamp)
            context.skip_frame = "NONREF" if skip else "DEFAULT"
            try:
                yield from context.decode(packet)
            except av.InvalidDataError:
                # The packet after the last frame may be where the file was truncated, which is harmless.
                if number < len(self.frame_of) - 1:
                    raise
        yield from context.decode(None)

    def _from_start(self) -> Iterator[Packet]:
        """Reopen the file and return its packets, since not every format can seek to its start."""
        self.close()
        # The table already holds what FFmpeg would decode several frames to find out, so it decodes none.
        self.container, self.stream = self.enter_context(open_video(self.path, skip_frame="all"))
        self.context = self.stream.codec_context
        self.context.options.pop("skip_frame", None)
        if self.codec:
            self.context = cast(av.VideoCodecContext, av.CodecContext.create(self.codec, "r"))
            self.context.options, self.context.thread_count = self.stream.codec_context.options, 1
        self.context.reorder_depth = self.reorder_depth
        self.is_open, key = True, self.table.key(0)
        packets = itertools.islice(video_packets(self.container, self.stream), key.packet, None)
        if (first := next(packets, None)) is None or first.size != key.size:
            raise Unreadable(self.path, "has changed since it was indexed")
        self.first_packet = first
        return itertools.chain([first], packets)

    def _seek(self, row: int) -> Iterator[Packet]:
        """Seek to the key frame in this row of `table.keys`, and return the packets from there on."""
        if not self.is_open:
            first = next(self._from_start())
            if (context := self.context).name == "h264":
                # x264 states its version only in the first packet, and files from old versions decode to
                # garbage unless the decoder has seen that packet.
                context.skip_frame = "ALL"
                context.decode(first)
        key = self.table.key(row)
        for target, by_byte in self._seek_targets(key, self.table.key(row - 1)):
            with suppress(av.FFmpegError):
                self.container.seek(target, stream=self.stream, unsupported_byte_offset=by_byte)
                packets = video_packets(self.container, self.stream)
                found = next((packet for packet in packets if _is_at_or_after(packet, key)), None)
                if found is not None and (found.pos, found.size) == (key.pos, key.size):
                    if self.first_packet.has_sidedata("palette"):
                        found.set_sidedata(self.first_packet.get_sidedata("palette"))
                    return itertools.chain([found], packets)
        raise _UnusableKeyFrame

    def _seek_targets(self, key: KeyFrame, previous_key: KeyFrame) -> list[tuple[int, bool]]:
        """List the seeks to try for a key frame, each as a target and whether that is a byte offset.

        Containers differ in which timestamp they seek by. Headerless formats have no index, and seek best by
        byte.
        """
        times = [(time, False) for time in (key.pts, key.dts, previous_key.dts) if time != MISSING]
        offsets = [(offset, True) for offset in (key.pos, previous_key.pos) if offset != MISSING]
        return offsets + times if is_headerless(self.container) else times + offsets


def _is_at_or_after(packet: Packet, key: KeyFrame) -> bool:
    """Tell whether a packet is the key frame's, or lies after it in the file."""
    return (packet.pos or 0) > key.pos or (packet.pos, packet.size) == (key.pos, key.size)
