"""Opens a video file with PyAV, and reads the metadata in its container, such as MP4 or Matroska."""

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

UNFINISHED_AVI_FRAMES = 1 << 30  # An AVI file that was written to a pipe states this frame count.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""The decoders that read WebM's alpha channel. FFmpeg's default decoders for these codecs miss it."""

_log_level_lock = threading.Lock()


class Crop(NamedTuple):
    """How many stored pixels are not shown at each edge."""

    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0


@dataclass(frozen=True)
class VideoMetadata:
    """What a file's headers say about how to display its video."""

    crop: Crop
    pixel_aspect: float
    """A pixel's width divided by its height."""
    coded_pixel_aspect: float
    """The pixel aspect that the codec states, which the container may override."""
    parity: Parity | None
    """Which field (the even or the odd rows) comes first, if the stream is marked as interlaced."""
    flags_each_frame: bool
    """Whether each frame's own flag overrides `parity`, as for progressive film on DVD or in broadcasts."""
    alpha_decoder: str | None
    """The decoder from `ALPHA_DECODERS` to use, if the video has such an alpha channel."""
    is_raw_avi: bool
    """Whether it is an AVI file of uncompressed pixels."""
    is_headerless: bool

    @classmethod
    def of(cls, container: InputContainer, stream: av.VideoStream) -> Self:
        context, tags = stream.codec_context, {key.lower(): tag for key, tag in stream.metadata.items()}
        return cls(
            crop=_stated_crop(container, stream),
            pixel_aspect=float(stream.sample_aspect_ratio or 1),
            coded_pixel_aspect=float(context.sample_aspect_ratio or 1),
            parity=PARITIES.get(context.field_order),
            flags_each_frame=is_headerless(container) or context.name == "mpeg2video",
            alpha_decoder=ALPHA_DECODERS.get(context.name) if tags.get("alpha_mode") == "1" else None,
            is_raw_avi=(container.format.name, context.name) == ("avi", "rawvideo"),
            is_headerless=is_headerless(container),
        )


@contextmanager
def open_video(path: Path, **options: str) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Open a file, and yield its container and its main video stream. `options` go to FFmpeg.

    FFmpeg's errors become `Unreadable`, also inside the `with` block, except those that are an `OSError`.
    """
    # FFmpeg decodes a little as it opens a file, so the limit must hold from the start.
    options = {"max_pixels": str(MAX_SIDE**2), "threads": "1", **options}
    try:
        # The path is absolute so that FFmpeg never takes a name with a colon for a network address.
        with av.open(str(path.absolute()), options=options, metadata_errors="replace") as container:
            yield container, _main_stream(path, container)
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise
        raise Unreadable(path, f"cannot be read as a video: {error.strerror}") from None


def _main_stream(path: Path, container: InputContainer) -> av.VideoStream:
    """Return the video stream that FFmpeg prefers, but never an attached picture such as cover art."""
    streams = [video for video in container.streams.video if not video.disposition & Disposition.attached_pic]
    if not streams:
        raise Unreadable(
            path, "has sound but no video in it" if container.streams.audio else "has no video in it"
        )
    best = container.streams.best("video")
    stream = next((video for video in streams if video is best), streams[0])
    if stream.codec_context is None:
        raise Unreadable(path, "is in a codec that FFmpeg cannot decode")
    stream.codec_context.thread_count = 1  # Several files are read in parallel instead.
    return stream


def is_headerless(container: InputContainer) -> bool:
    """Tell whether a format has no header or index, like MPEG-TS, and so can be cut and joined anywhere."""
    return bool(Flags(container.format.flags) & (Flags.ts_discont | Flags.no_timestamps))


def stated_frames(stream: av.VideoStream) -> int:
    """Return the number of frames that the header states, or 0 if it states none."""
    return 0 if stream.frames == UNFINISHED_AVI_FRAMES else stream.frames


def _stated_crop(container: InputContainer, stream: av.VideoStream) -> Crop:
    """Return the crop that MP4 (as its "clean aperture") or Matroska states.

    PyAV does not expose it, so it is parsed from FFmpeg's text summary of the file.
    """
    with _log_level_lock:
        level = av.logging.get_level()
        av.logging.set_level(av.logging.INFO)
        try:
            summary = container.dumps_format()  # type: ignore[attr-defined]
        finally:
            av.logging.set_level(level)
    # The split gives a preamble, and then each stream's number followed by its text.
    sections = re.split(r"^ +Stream #0:(\d+)", summary, flags=re.MULTILINE)
    section = dict(zip(sections[1::2], sections[2::2], strict=True)).get(str(stream.index), "")
    # The four numbers are in the order of `Crop`'s fields.
    match = re.search(r"^ +Frame [Cc]ropping: (\d+)/(\d+)/(\d+)/(\d+)$", section, re.MULTILINE)
    return Crop(*map(int, match.groups())) if match else Crop()
