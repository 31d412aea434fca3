"""Defines `Video`, which reads a video file's frames by number, as a player shows them.

packets.py finds where each frame is stored, decoding.py decodes it, interlace.py deinterlaces it, and
display.py converts it to upright RGB.
"""

import bisect
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from ds_train.data.media import display, hdr, interlace
from ds_train.data.media.containers import Crop
from ds_train.data.media.decoding import Decoder
from ds_train.data.media.packets import PacketTable, VideoAnalysis, analyse_video
from ds_train.data.media.recording import NEARLY_BLACK, Recording, Size, VideoInfo, check_limits
from ds_train.errors import Unreadable, first_few

MAX_HEADERS = 16
"""At most this many key frames with different size headers are decoded to find changes of size."""

FrameAspect = tuple[av.VideoFrame, float]
"""A decoded frame, and the width of its pixels divided by their height."""


@dataclass(frozen=True)
class Video(Recording):
    """A video file, with all that is needed to read any of its frames without scanning it again."""

    file_size: int
    """In bytes, to notice when the file changes."""
    table: list[str]
    """The `PacketTable` in its packed form."""
    by_timestamps: bool
    """True if the order of the frames comes from timestamps, and False if from decoding the file."""
    reorder_depth: int
    """How many frames the decoder holds back to put them in the order of display."""
    alpha_decoder: str | None
    """The decoder to use, if the usual one would drop the alpha channel."""
    crop: Sequence[int]
    """How many pixels are hidden at the left, right, top and bottom, as in `Crop`."""
    transposed: bool
    """Whether rows and columns must be swapped to turn a frame upright."""
    flipped_axes: list[int]
    """The axes to flip, after any transposition, to turn a frame upright."""
    transfer: str | None
    """How high dynamic range (HDR) video encodes brightness, "PQ" or "HLG". It is None for other video."""
    parity: interlace.Parity | None
    """Whether the even or the odd rows come first. It is set if only the container says interlaced."""
    ignore_alpha: bool
    """Whether the pixels' fourth channel is only padding."""
    aspect_starts: list[int]
    """The numbers of the frames at which the size or pixel aspect may change, starting with 0."""
    pixel_aspects: list[float]
    """A pixel's width over its height. Each applies from the matching frame in `aspect_starts` on."""
    is_interlaced: bool
    has_alpha: bool
    is_untagged_hd: bool
    """Whether it is of HD size and names no colour matrix."""
    assume_bt709: bool = True
    """Whether to read untagged HD as BT.709, like players. FFmpeg writes and reads it as BT.601."""

    @classmethod
    def examine(cls, path: Path) -> Self:
        if not (file_size := path.stat().st_size):
            raise Unreadable(path, "is empty")
        analysis = analyse_video(path)
        first, metadata = analysis.first_frame, analysis.metadata
        table, warnings = _complete_frames(path, analysis)
        frames, (transposed, flipped_axes) = len(table.packets), display.orientation(first)
        height, width = display.shown_size(first, metadata.crop, metadata.pixel_aspect, transposed)
        check_limits(path, frames, width, height)
        try:
            thumbnail = VideoReformatter().reformat(first, 16, 16, "rgba", threads=1).to_ndarray()
        except av.FFmpegError:
            raise Unreadable(
                path, "has a colour matrix, such as YCgCo, that cannot be converted. Encode it as BT.709"
            ) from None
        sections = _size_sections(path, analysis, table)
        sizes = {
            start: display.shown_size(frame, metadata.crop, aspect, transposed)
            for start, (frame, aspect) in sections.items()
        }
        section_frames = [frame for frame, _ in sections.values()]
        video = cls(
            path,
            VideoInfo(frames, width, height, frames * 1e6 / max(1, int(table.microseconds[-1]))),
            file_size=file_size,
            table=table.pack(),
            by_timestamps=analysis.by_timestamps,
            reorder_depth=analysis.reorder_depth,
            alpha_decoder=metadata.alpha_decoder,
            crop=metadata.crop,
            transposed=transposed,
            flipped_axes=flipped_axes,
            transfer=hdr.TRANSFERS.get(first.color_trc),
            parity=None if first.interlaced_frame or metadata.flags_each_frame else metadata.parity,
            # Screen recorders leave the fourth byte of raw pixels at 0, without meaning transparency.
            ignore_alpha=metadata.is_raw_avi and not thumbnail[..., 3].any(),
            aspect_starts=list(sections),
            pixel_aspects=[aspect for _, aspect in sections.values()],
            is_interlaced=bool(metadata.parity) or any(frame.interlaced_frame for frame in section_frames),
            has_alpha=display.has_alpha(first) or bool(metadata.alpha_decoder),
            is_untagged_hd=any(map(display.is_untagged_hd, section_frames)),
        )
        warnings += size_changes(sizes)
        if max(component.bits for component in first.format.components) == 16 and video.is_nearly_black():
            warnings.append(NEARLY_BLACK)
        return dataclasses.replace(video, warnings=warnings)

    def assuming_bt709(self, assume_bt709: bool) -> Self:
        return dataclasses.replace(self, assume_bt709=assume_bt709)

    def times(self) -> np.ndarray:
        return PacketTable.unpack(self.table).microseconds[:-1] / 1e6

    def notes(self) -> list[str]:
        gaps, matrix = np.diff(self.times()), "BT.709" if self.assume_bt709 else "BT.601"
        notes = {
            f"HDR ({self.transfer}), tone-mapped": self.transfer,
            f"HD that names no colour matrix, read as {matrix}": self.is_untagged_hd,
            "flagged as interlaced, deinterlaced": self.is_interlaced,
            "cropped as its container says": any(self.crop),
            "variable frame rate": gaps.size and np.ptp(gaps) > max(0.002, np.median(gaps) / 2),
        }
        return [note for note, applies in notes.items() if applies]

    def pictures(self, wanted: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        return (picture for picture, _ in self.pictures_and_sizes(wanted, size))

    def pictures_and_sizes(self, wanted: Sequence[int], size: Size) -> Iterator[tuple[np.ndarray, Size]]:
        """Yield each of `pictures` together with its frame's displayed size before resizing."""
        if self.path.stat().st_size != self.file_size:
            raise Unreadable(self.path, "has changed since it was indexed")
        crop = Crop(*self.crop)
        converter = display.FrameConverter(
            self.info,
            crop,
            self.transposed,
            self.flipped_axes,
            self.transfer,
            self.assume_bt709,
            self.ignore_alpha,
        )
        for number, frame in zip(wanted, self._progressive_frames(wanted), strict=True):
            aspect = self.pixel_aspects[bisect.bisect_right(self.aspect_starts, number) - 1]
            frame_size = display.shown_size(frame, crop, aspect, self.transposed)
            yield converter.picture(frame, frame_size, size), frame_size

    def _progressive_frames(self, wanted: Sequence[int]) -> Iterator[av.VideoFrame]:
        """Yield the wanted frames, deinterlaced where necessary.

        Deinterlacing needs a frame's neighbours, so from the first interlaced frame on, those are decoded
        too.
        """
        settings = self.path, PacketTable.unpack(self.table), self.reorder_depth, self.by_timestamps
        done = 0
        if not self.is_interlaced:
            with Decoder(*settings, self.alpha_decoder) as decoder:
                for frame in decoder.frames(wanted):
                    if frame.interlaced_frame:
                        break
                    yield frame
                    done += 1
        if rest := wanted[done:]:
            with Decoder(*settings, self.alpha_decoder) as decoder:
                decoded = decoder.frames(interlace.with_neighbours(rest, self.info.frames))
                yield from interlace.deinterlaced(decoded, rest, self.parity)


def _complete_frames(path: Path, analysis: VideoAnalysis) -> tuple[PacketTable, list[str]]:
    """Return the table without the frames that truncation has spoilt, and a warning if there are any."""
    table, is_truncated = analysis.table, analysis.scan.is_truncated
    # A headerless format's packets may state no length, so only decoding the last packet shows a cut.
    if analysis.metadata.is_headerless and not is_truncated:
        is_truncated = _decode_one(path, analysis, table, int(table.packets.argmax())) is None
    if not is_truncated:
        return table, []
    last_is_lost = analysis.metadata.is_headerless or analysis.scan.last_is_incomplete
    # With reordering, the last frames that are left belong after lost frames, so they go too.
    kept = len(table.packets) - analysis.reorder_depth - last_is_lost
    if kept < 1:
        raise Unreadable(path, "is cut short after 0 frames. Copy it again, or remove it")
    return table.first(kept), [f"is cut short: it ends inside a packet. Its {kept} whole frames are used"]


def _size_sections(path: Path, analysis: VideoAnalysis, table: PacketTable) -> dict[int, FrameAspect]:
    """Find the frames at which the video's size may change.

    Return a dict from each such frame's number, starting with 0, to a decoded frame that has the same size
    header.
    """
    sections, headers = {0: (analysis.first_frame, analysis.metadata.pixel_aspect)}, analysis.scan.headers
    by_header = {header: sections[0] for packet, header in headers.items() if packet <= table.key(0).packet}
    for number in np.flatnonzero(np.isin(table.packets, list(headers))).tolist():
        if number == 0:
            continue
        header = headers[int(table.packets[number])]
        if header not in by_header and len(by_header) < MAX_HEADERS:
            by_header[header] = _decode_one(path, analysis, table, number) or sections[0]
        if header in by_header:
            sections[number] = by_header[header]
    return sections


def _decode_one(path: Path, analysis: VideoAnalysis, table: PacketTable, number: int) -> FrameAspect | None:
    """Decode one frame and return it with its pixel aspect, or return None if it is damaged."""
    metadata = analysis.metadata
    decoder = Decoder(path, table, analysis.reorder_depth, analysis.by_timestamps)
    with suppress(Unreadable), decoder:
        frame = next(decoder.frames([number]))
        aspect = float(decoder.context.sample_aspect_ratio or 1)
        # The container's aspect overrides the codec's for as long as the codec's stays the same.
        return frame, metadata.pixel_aspect if aspect == metadata.coded_pixel_aspect else aspect
    return None


def size_changes(sizes: dict[int, Size]) -> list[str]:
    """Return a warning if the size changes. `sizes` is keyed by increasing frame numbers, from 0."""
    changes = [
        f"{size[1]}x{size[0]} at frame {number}"
        for (_, previous_size), (number, size) in itertools.pairwise(sizes.items())
        if size != previous_size
    ]
    if not changes:
        return []
    first = f"{sizes[0][1]}x{sizes[0][0]}"
    return [f"changes its size from {first} to {first_few(changes)}. Those frames are fitted into {first}"]


def indexed_video(path: str | os.PathLike[str]) -> Video:
    """Return the `Video` at a path, from the cache in memory if it was examined recently."""
    return Video.recall(Path(path))
