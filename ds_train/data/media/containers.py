"""Opens a video file, and tells whether all of it is there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition

from ds_train.data.media.recording import MAX_SIDE
from ds_train.errors import Unreadable

STATE_THEIR_LENGTH = ("matroska,webm", "flv", "asf", "mxf")
"""Formats whose duration comes from the header. Others estimate it, at times wildly."""
SLACK_SECONDS = 0.5
UNFINISHED_AVI = 1 << 30  # The frame count of one that was written to a pipe.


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


def is_cut_short(container: InputContainer, stream: av.VideoStream, end: float) -> bool:
    """Whether the header promises more than a file holds, whose last packet ends at `end` seconds."""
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
