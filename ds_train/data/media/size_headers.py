"""Finds the key frames at which a video's size may change, without decoding any.

Each codec states the frame size near the start of a key frame, and those bytes are called its size header
here. They are only compared, never parsed: where they differ, that frame is decoded to learn its size. So a
pattern that matches a few bytes too many costs only time.
"""

import re

import av

SEARCHED_BYTES = 2048
# H.264 and HEVC streams consist of NAL (network abstraction layer) units. Each follows the start code
# 00 00 01, or its length in four bytes, which is 00 00 00 and one more byte for a short unit.
_NAL = rb"\0\0(?:\x01|\0.)"
_MPEG_SEQUENCE = rb"\0\0\x01\xb3.{4}"
# Each pattern is the marker of the codec's header, and then enough bytes to include the size.
_PATTERNS = {
    "av1": rb"\A(?:\x12\0)?\x0a.{10}",
    "h264": _NAL + rb"[\x27\x47\x67].{18}",
    "hevc": _NAL + rb"\x42\x01.{36}",
    "mjpeg": rb"\xff[\xc0-\xc2]\0.{6}",
    "mpeg1video": _MPEG_SEQUENCE,
    "mpeg2video": _MPEG_SEQUENCE,
    "mpeg4": rb"\0\0\x01[\x20-\x2f].{11}",
    "png": rb"IHDR.{8}",
    "prores": rb"icpf.{13}",
    "vp8": rb"\x9d\x01\x2a.{4}",
    "vp9": rb"\x49\x83\x42.{5}",
}
SIZE_HEADERS = {codec: re.compile(pattern, re.DOTALL) for codec, pattern in _PATTERNS.items()}


def size_header(packet: av.Packet, codec: str) -> bytes:
    """Return the bytes in which a key frame states its size, or b"" if it keeps the earlier size."""
    # Some containers send a codec's new parameters beside the packet.
    if packet.has_sidedata("new_extradata"):
        return bytes(packet.get_sidedata("new_extradata"))
    match = codec in SIZE_HEADERS and SIZE_HEADERS[codec].search(memoryview(packet)[:SEARCHED_BYTES])
    return bytes(match[0]) if match else b""
