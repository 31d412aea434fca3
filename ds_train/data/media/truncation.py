"""Detects video files that are truncated, for example by an interrupted copy.

FFmpeg reads most truncated files as if they were shorter videos, so the structure of each container format is
checked here.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import av
from av.container import InputContainer

from ds_train.data.media.containers import stated_frames

FORMATS_WITH_DURATION = ("matroska,webm", "flv", "asf", "mxf")
"""The formats whose header states a duration. For other formats FFmpeg estimates it, at times wildly."""
SLACK_SECONDS = 0.5  # A whole file may end this much before its stated duration.
TAIL_BYTES = 1 << 17  # This holds a whole Ogg page or MPEG packet, which have up to 64 KiB.
SEGMENT, CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"  # These are IDs of Matroska elements.


def ends_before_its_stated_length(container: InputContainer, stream: av.VideoStream, end: float) -> bool:
    """Tell whether a file is shorter than its header states. Its last packet ends at `end` seconds."""
    path, format_name = Path(container.name), container.format.name
    size = path.stat().st_size
    if format_name == "avi":
        return end < stated_frames(stream) * (stream.time_base or 0) - SLACK_SECONDS
    if format_name == "gif":  # A GIF states no length, but it ends with the marker "\0;".
        with path.open("rb") as file:
            file.seek(max(0, size - 64))
            return b"\0;" not in file.read()
    if format_name in FORMATS_WITH_DURATION:
        return end < (container.duration or 0) / av.time_base * 0.99 - SLACK_SECONDS
    entries = stream.index_entries
    return len(entries) > 0 and entries[-1].pos + entries[-1].size > size


def ends_inside_a_packet(container: InputContainer, last: av.Packet) -> bool:
    """Tell whether a file stops partway through a packet or another unit of its format.

    `last` is the last packet that FFmpeg read from it.
    """
    path, format_name = Path(container.name), container.format.name.partition(",")[0]
    if last.is_corrupt:
        return True
    if format_name == "yuv4mpegpipe":
        return (last.pos or 0) + last.size < path.stat().st_size
    if format_name not in _CHECKS:
        return False
    with path.open("rb") as file:
        return _CHECKS[format_name](file, path.stat().st_size)


def _matroska_is_truncated(file: BinaryIO, size: int) -> bool:
    """Tell whether the last element of a Matroska file runs past the file's end.

    An element is an ID, a length and the content. The segment and clusters of a live recording state no
    length, so the elements inside them are checked instead.
    """
    offset = 0
    while offset < size:
        file.seek(offset)
        head = file.read(12).ljust(12, b"\x80")
        id_bytes = 9 - head[0].bit_length()  # The leading zeros of a number tell how long it is.
        size_bytes = 9 - head[id_bytes].bit_length()
        if id_bytes > 4 or size_bytes > 8:  # This is padding or damage, and not an element.
            return False
        unknown_length = (1 << 7 * size_bytes) - 1
        length = int.from_bytes(head[id_bytes : id_bytes + size_bytes]) & unknown_length
        offset += id_bytes + size_bytes
        if length != unknown_length or head[:id_bytes] not in (SEGMENT, CLUSTER):
            offset += length
            if head[:id_bytes] == SEGMENT:
                break
    return offset > size


def _mp4_is_truncated(file: BinaryIO, size: int) -> bool:
    """Tell whether an MP4 file ends inside a box, or after a fragment's header and before its data.

    A box is a length, a type and the content. Phones append data that is not a box, so only the types that
    hold the video itself count.
    """
    offset, box_type = 0, b""
    while offset + 8 <= size:
        file.seek(offset)
        head = file.read(16)
        length, box_type = int.from_bytes(head[:4]), head[4:8]
        length = int.from_bytes(head[8:]) if length == 1 else length  # 1 means that 64 bits follow.
        if length < 8:  # 0 stands for the rest of the file.
            return False
        offset += length
    ends_inside_a_box = offset > size and box_type in (b"mdat", b"moof", b"moov")
    return ends_inside_a_box or (offset == size and box_type == b"moof")


def _avi_is_truncated(file: BinaryIO, size: int) -> bool:
    """Tell whether an AVI file is smaller than its header states.

    A file that was written to a pipe has all bits of that size set, and is not judged.
    """
    return size < int.from_bytes(file.read(8)[4:], "little") + 8 < 2**32


def _transport_stream_is_truncated(file: BinaryIO, size: int) -> bool:
    """Tell whether the sync bytes of the last two MPEG-TS packets are out of place.

    A packet of such a transport stream has the sync byte 0x47. The three usual packet sizes are tried: 188,
    192 (with 4 bytes before the sync byte) and 204.
    """
    tail = _tail(file, size).rjust(408)
    offsets_from_end = (188, 376), (188, 380), (204, 408)
    return not any(tail[-last] == tail[-previous] == 0x47 for last, previous in offsets_from_end)


def _program_stream_is_truncated(file: BinaryIO, size: int) -> bool:
    """Tell whether the packets in an MPEG-PS file's last pack state more bytes than it has.

    Such a program stream is a series of packs, which start with 00 00 01 BA and hold packets. A packet starts
    with 00 00 01, a type from BB to FF, and its length in two bytes.
    """
    pack, offset = _tail(file, size).rpartition(b"\0\0\x01\xba")[2], 0
    packet_header = re.compile(rb"\0\0\x01[\xbb-\xff](..)", re.DOTALL)
    while packet := packet_header.search(pack, offset):
        offset = packet.end() + int.from_bytes(packet[1])
    return not 0 < offset <= len(pack)


def _ogg_is_truncated(file: BinaryIO, size: int) -> bool:
    """Tell whether an Ogg file's last page is incomplete, or lacks the flag that ends a stream.

    After a page's marker, byte 0 has that flag (4), byte 21 counts its segments, and their lengths follow.
    """
    page = _tail(file, size).rpartition(b"OggS\0")[2]
    if len(page) < 22 or not page[0] & 4:
        return True
    return len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]])


def _tail(file: BinaryIO, size: int) -> bytes:
    file.seek(-min(size, TAIL_BYTES), os.SEEK_END)
    return file.read()


_CHECKS: dict[str, Callable[[BinaryIO, int], bool]] = {
    "avi": _avi_is_truncated,
    "matroska": _matroska_is_truncated,
    "mov": _mp4_is_truncated,
    "mpeg": _program_stream_is_truncated,
    "mpegts": _transport_stream_is_truncated,
    "ogg": _ogg_is_truncated,
}
