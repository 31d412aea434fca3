"""Tells whether all of a video file is there.

FFmpeg takes most files that were cut for shorter videos, so their structure is checked here.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import av
from av.container import InputContainer

from ds_train.data.media.containers import stated_frames

STATE_THEIR_LENGTH = ("matroska,webm", "flv", "asf", "mxf")
"""Formats whose duration comes from the header. Others estimate it, at times wildly."""
SLACK_SECONDS = 0.5
TAIL_BYTES = 1 << 17  # It holds a whole page of Ogg or packet of MPEG, which have up to 64 KiB.
SEGMENT, CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"  # Matroska's IDs.


def ends_before_its_stated_length(container: InputContainer, stream: av.VideoStream, end: float) -> bool:
    """Tell whether the header promises more than a file holds, whose last packet ends at `end` seconds."""
    size = Path(container.name).stat().st_size
    if container.format.name == "avi":
        return end < stated_frames(stream) * (stream.time_base or 0) - SLACK_SECONDS
    if container.format.name == "gif":  # It states no length, but it has a closing mark.
        with Path(container.name).open("rb") as file:
            file.seek(max(0, size - 64))
            return b"\0;" not in file.read()
    if container.format.name in STATE_THEIR_LENGTH:
        return end < (container.duration or 0) / av.time_base * 0.99 - SLACK_SECONDS
    entries = stream.index_entries
    return len(entries) > 0 and entries[-1].pos + entries[-1].size > size


def ends_inside_a_packet(container: InputContainer, last: av.Packet) -> bool:
    """Tell whether a file stops within a unit of its format. `last` is the last packet that it gave."""
    path, kind = Path(container.name), container.format.name.partition(",")[0]
    if last.is_corrupt:
        return True
    if kind == "yuv4mpegpipe":
        return (last.pos or 0) + last.size < path.stat().st_size
    if kind not in _CHECKS:
        return False
    with path.open("rb") as file:
        return _CHECKS[kind](file, path.stat().st_size)


def _matroska_is_cut(file: BinaryIO, size: int) -> bool:
    """Step over the elements. A live recording's segment and clusters state no size, and are entered."""
    place = 0
    while place < size:
        file.seek(place)
        head = file.read(12).ljust(12, b"\x80")
        id_bytes = 9 - head[0].bit_length()  # The leading zeros of a number tell how long it is.
        size_bytes = 9 - head[id_bytes].bit_length()
        if id_bytes > 4 or size_bytes > 8:  # Padding or damage, and no element.
            return False
        unknown = (1 << 7 * size_bytes) - 1
        length = int.from_bytes(head[id_bytes : id_bytes + size_bytes]) & unknown
        place += id_bytes + size_bytes
        if length != unknown or head[:id_bytes] not in (SEGMENT, CLUSTER):
            place += length
            if head[:id_bytes] == SEGMENT:
                break
    return place > size


def _mp4_is_cut(file: BinaryIO, size: int) -> bool:
    """Step over the boxes. Phones append data that is no box, so only those of the video itself count."""
    place, kind = 0, b""
    while place + 8 <= size:
        file.seek(place)
        head = file.read(16)
        length, kind = int.from_bytes(head[:4]), head[4:8]
        length = int.from_bytes(head[8:]) if length == 1 else length
        if length < 8:  # 0 stands for the rest of the file.
            return False
        place += length
    return (place > size and kind in (b"mdat", b"moof", b"moov")) or (place == size and kind == b"moof")


def _avi_is_cut(file: BinaryIO, size: int) -> bool:
    """Compare with the size in the header, which has all bits set if the file was written to a pipe."""
    return size < int.from_bytes(file.read(8)[4:], "little") + 8 < 2**32


def _transport_stream_is_cut(file: BinaryIO, size: int) -> bool:
    """Look for the sync bytes of the last two packets, with each of the three usual spacings."""
    tail = _tail(file, size).rjust(408)
    return not any(
        tail[-last] == tail[-before] == 0x47 for last, before in ((188, 376), (188, 380), (204, 408))
    )


def _program_stream_is_cut(file: BinaryIO, size: int) -> bool:
    """Step over the packets of the last pack, which each state their length."""
    pack, place = _tail(file, size).rpartition(b"\0\0\x01\xba")[2], 0
    start = re.compile(rb"\0\0\x01[\xbb-\xff](..)", re.DOTALL)
    while packet := start.search(pack, place):
        place = packet.end() + int.from_bytes(packet[1])
    return not 0 < place <= len(pack)


def _ogg_is_cut(file: BinaryIO, size: int) -> bool:
    """Check that the last page is whole, and has the flag that ends a stream."""
    page = _tail(file, size).rpartition(b"OggS\0")[2]
    if len(page) < 22 or not page[0] & 4:
        return True
    return len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]])


def _tail(file: BinaryIO, size: int) -> bytes:
    file.seek(-min(size, TAIL_BYTES), os.SEEK_END)
    return file.read()


_CHECKS: dict[str, Callable[[BinaryIO, int], bool]] = {
    "avi": _avi_is_cut,
    "matroska": _matroska_is_cut,
    "mov": _mp4_is_cut,
    "mpeg": _program_stream_is_cut,
    "mpegts": _transport_stream_is_cut,
    "ogg": _ogg_is_cut,
}
