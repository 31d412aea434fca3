"""Opens a video file, and reads what its container says of it."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import av
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition

from ds_train.data.media.interlace import PARITIES, Parity
from ds_train.data.media.recording import MAX_SIDE
from ds_train.errors import Unreadable

UNFINISHED_AVI = 1 << 30  # The frame count of one that was written to a pipe.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""WebM keeps alpha beside the frames, where FFmpeg's own decoders do not look."""

_log_level = threading.Lock()


class Crop(NamedTuple):
    """The stored pixels that are not shown, at each edge."""

    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0


@dataclass(frozen=True)
class Stated:
    """What a file's headers say of how to show it."""

    crop: Crop
    pixel_aspect: float
    coded_pixel_aspect: float
    """The codec's own, which the container may overrule."""
    parity: Parity | None
    flags_each_frame: bool
    """Whether the frames' own flags overrule `parity`. Film on DVD and in broadcasts is progressive so."""
    alpha_decoder: str | None
    is_raw_avi: bool
    is_stream: bool

    @classmethod
    def of(cls, container: InputContainer, stream: av.VideoStream) -> Self:
        context, tags = stream.codec_context, {key.lower(): tag for key, tag in stream.metadata.items()}
        return cls(
            crop=_stated_crop(container, stream),
            pixel_aspect=float(stream.sample_aspect_ratio or 1),
            coded_pixel_aspect=float(context.sample_aspect_ratio or 1),
            parity=PARITIES.get(context.field_order),
            flags_each_frame=is_stream(container) or context.name == "mpeg2video",
            alpha_decoder=ALPHA_DECODERS.get(context.name) if tags.get("alpha_mode") == "1" else None,
            is_raw_avi=(container.format.name, context.name) == ("avi", "rawvideo"),
            is_stream=is_stream(container),
        )


@contextmanager
def open_video(path: Path, **options: str) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    # FFmpeg decodes a little as it opens a file, so the limit must hold from the start.
    options = {"max_pixels": str(MAX_SIDE**2), "threads": "1", **options}
    try:
        # An absolute path, so that FFmpeg never takes a name with a colon for a network address.
        with av.open(str(path.absolute()), options=options, metadata_errors="replace") as container:
            yield container, _main_stream(path, container)
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise
        raise Unreadable(path, f"cannot be read as a video: {error.strerror}") from None


def _main_stream(path: Path, container: InputContainer) -> av.VideoStream:
    streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
    if not streams:
        raise Unreadable(path, f"has {'sound but ' * bool(container.streams.audio)}no video in it")
    best = container.streams.best("video")
    stream = next((each for each in streams if each is best), streams[0])
    if stream.codec_context is None:
        raise Unreadable(path, "is in a codec that FFmpeg cannot decode")
    stream.codec_context.thread_count = 1  # Files are read side by side instead.
    return stream


def is_stream(container: InputContainer) -> bool:
    """Whether it is a format without header or index, which may be cut and joined anywhere."""
    return bool(Flags(container.format.flags) & (Flags.ts_discont | Flags.no_timestamps))


def stated_frames(stream: av.VideoStream) -> int:
    """What the header says, or 0."""
    return 0 if stream.frames == UNFINISHED_AVI else stream.frames


def _stated_crop(container: InputContainer, stream: av.VideoStream) -> Crop:
    """Return MP4's clean aperture or Matroska's crop, which PyAV shows only in FFmpeg's file summary."""
    with _log_level:
        level = av.logging.get_level()
        av.logging.set_level(av.logging.INFO)
        try:
            summary = container.dumps_format()  # type: ignore[attr-defined]
        finally:
            av.logging.set_level(level)
    sections = re.split(r"^ +Stream #0:(\d+)", summary, flags=re.MULTILINE)
    own = dict(zip(sections[1::2], sections[2::2], strict=True)).get(str(stream.index), "")
    found = re.search(r"^ +Frame [Cc]ropping: (\d+)/(\d+)/(\d+)/(\d+)$", own, re.MULTILINE)
    return Crop(*map(int, found.groups())) if found else Crop()
