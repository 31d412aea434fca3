"""Video files, read as a player shows them."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from torch import Tensor

from ds_train.data.media import hdr
from ds_train.data.media.decoding import Decoder
from ds_train.data.media.packets import Table, survey
from ds_train.data.media.recording import Recording, Size, VideoInfo, check_limits, os_errors_explained
from ds_train.errors import Unreadable

UNTAGGED = 2  # As a frame's colour space.
# Without the two flags, FFmpeg halves the width of the colours and makes the picture darker by a level.
RESIZING = Interpolation.BILINEAR | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND


@dataclass(frozen=True)
class Video(Recording):
    file_size: int
    table: list[str]
    by_timestamps: bool
    reorder_depth: int
    transposed: bool
    flipped_axes: list[int]
    transfer: str | None
    """Which kind of HDR it is."""
    is_untagged_hd: bool
    assume_bt709: bool = False
    """For untagged HD, which players take as BT.709 and which FFmpeg writes and reads as BT.601."""

    @classmethod
    def examine(cls, path: Path) -> Self:
        if not (file_size := path.stat().st_size):
            raise Unreadable(path, "is empty")
        found = survey(path)
        first, frames = found.first, len(found.table.packets)
        transposed, flipped_axes = _orientation(first)
        width, height = (first.height, found.width) if transposed else (found.width, first.height)
        check_limits(path, frames, width, height)
        try:
            VideoReformatter().reformat(first, 16, 16, "rgb24", threads=1)
        except av.FFmpegError:
            raise Unreadable(
                path, "has a colour matrix, such as YCgCo, that cannot be converted. Encode it as BT.709"
            ) from None
        is_yuv = first.format.name.startswith("yuv") and not first.format.name.startswith("yuvj")
        return cls(
            path,
            VideoInfo(frames, width, height, frames * 1e6 / max(1, int(found.table.microseconds[-1]))),
            file_size=file_size,
            table=found.table.pack(),
            by_timestamps=found.by_timestamps,
            reorder_depth=found.reorder_depth,
            transposed=transposed,
            flipped_axes=flipped_axes,
            transfer=hdr.TRANSFERS.get(first.color_trc),
            is_untagged_hd=is_yuv and first.colorspace == UNTAGGED and min(width, height) > 576,
        )

    def times(self) -> np.ndarray:
        return Table.unpack(self.table).microseconds[:-1] / 1e6

    def notes(self) -> list[str]:
        gaps = np.diff(self.times())
        notes = {
            f"HDR ({self.transfer}), tone-mapped": self.transfer,
            "HD that names no colour matrix, read as BT.601": self.is_untagged_hd,
            "variable frame rate": gaps.size and np.ptp(gaps) > max(0.002, np.median(gaps) / 2),
        }
        return [note for note, applies in notes.items() if applies]

    def pictures(self, wanted: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        if self.path.stat().st_size != self.file_size:
            raise Unreadable(self.path, "has changed since it was indexed")
        height, width = size[::-1] if self.transposed else size
        # PyAV's shared one may have threads, which a forked worker would wait for.
        scaler = VideoReformatter()
        with Decoder(self.path, Table.unpack(self.table), self.reorder_depth, self.by_timestamps) as decoder:
            for frame in decoder.frames(wanted):
                picture = scaler.reformat(
                    frame,
                    width,
                    height,
                    "rgb48le" if self.transfer else "rgb24",
                    src_colorspace=Colorspace.ITU709 if self.is_untagged_hd and self.assume_bt709 else None,
                    interpolation=None if (frame.width, frame.height) == (width, height) else RESIZING,
                    threads=1,
                ).to_ndarray()
                picture = hdr.tone_map(picture, self.transfer) if self.transfer else picture
                yield np.flip(picture.swapaxes(0, 1) if self.transposed else picture, (*self.flipped_axes,))


def _orientation(frame: av.VideoFrame) -> tuple[bool, list[int]]:
    """Whether to swap a picture's axes, and which to reverse then. Front cameras also mirror."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, []
    # It shows (x, y) at (ax + cy, bx + dy).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transposed = abs(b) > abs(a)
    return transposed, [axis for axis, factor in enumerate((b, c) if transposed else (d, a)) if factor < 0]


def indexed_video(path: str | os.PathLike[str]) -> Video:
    """The latest files' indexes are kept in memory."""
    with os_errors_explained(Path(path)):
        status = Path(path).stat()
        return _examine(Path(path).absolute(), status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=1024)
def _examine(path: Path, *_version: int) -> Video:
    return Video.examine(path)


def probe(path: str | os.PathLike[str]) -> VideoInfo:
    """The length, size and rate of a video file."""
    return indexed_video(path).info


def read_frames(path: str | os.PathLike[str], indices: Iterable[int], *, size: Size | None = None) -> Tensor:
    """Frames as uint8 RGB (T, H, W, 3), upright and with square pixels, resized to `size` (H, W) if given."""
    return indexed_video(path).read(indices, size)
