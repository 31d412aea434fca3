"""Video files, read as a player shows them."""

import bisect
import dataclasses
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
from ds_train.data.media.packets import PacketTable, Survey, survey
from ds_train.data.media.recording import (
    NEARLY_BLACK,
    Recording,
    Size,
    VideoInfo,
    check_limits,
    is_nearly_black,
    landmarks,
)
from ds_train.errors import Unreadable, first_few

MAX_HEADERS = 16
"""So many kinds of key frame are decoded to find changes of size."""


@dataclass(frozen=True)
class Video(Recording):
    file_size: int
    table: list[str]
    by_timestamps: bool
    reorder_depth: int
    alpha_decoder: str | None
    """The decoder to use, if the usual one would drop the alpha channel."""
    crop: Sequence[int]
    """The fields of `Crop`."""
    transposed: bool
    flipped_axes: list[int]
    transfer: str | None
    """Which kind of HDR it is."""
    parity: interlace.Parity | None
    """Set if only the container flags it as interlaced."""
    ignore_alpha: bool
    aspect_starts: list[int]
    pixel_aspects: list[float]
    """Each holds from its frame in `aspect_starts` on."""
    is_interlaced: bool
    has_alpha: bool
    is_untagged_hd: bool
    assume_bt709: bool = True
    """For untagged HD, which players take as BT.709 and which FFmpeg writes and reads as BT.601."""

    @classmethod
    def examine(cls, path: Path) -> Self:
        if not (file_size := path.stat().st_size):
            raise Unreadable(path, "is empty")
        found = survey(path)
        first, stated, (table, cuts) = found.first, found.stated, _whole_frames(path, found)
        frames, (transposed, flipped_axes) = len(table.packets), display.orientation(first)
        height, width = display.shown_size(first, stated.crop, stated.pixel_aspect, transposed)
        check_limits(path, frames, width, height)
        try:
            thumbnail = VideoReformatter().reformat(first, 16, 16, "rgba", threads=1).to_ndarray()
        except av.FFmpegError:
            raise Unreadable(
                path, "has a colour matrix, such as YCgCo, that cannot be converted. Encode it as BT.709"
            ) from None
        parts = _parts(path, found, table)
        sizes = {
            start: display.shown_size(frame, stated.crop, aspect, transposed)
            for start, (frame, aspect) in parts.items()
        }
        video = cls(
            path,
            VideoInfo(frames, width, height, frames * 1e6 / max(1, int(table.microseconds[-1]))),
            file_size=file_size,
            table=table.pack(),
            by_timestamps=found.by_timestamps,
            reorder_depth=found.reorder_depth,
            alpha_decoder=stated.alpha_decoder,
            crop=stated.crop,
            transposed=transposed,
            flipped_axes=flipped_axes,
            transfer=hdr.TRANSFERS.get(first.color_trc),
            parity=None if first.interlaced_frame or stated.flags_each_frame else stated.parity,
            # Screen recorders leave the fourth byte of raw pixels at 0, and mean nothing by it.
            ignore_alpha=stated.is_raw_avi and not thumbnail[..., 3].any(),
            aspect_starts=list(parts),
            pixel_aspects=[aspect for _, aspect in parts.values()],
            is_interlaced=bool(stated.parity) or any(frame.interlaced_frame for frame, _ in parts.values()),
            has_alpha=display.has_alpha(first) or bool(stated.alpha_decoder),
            is_untagged_hd=any(display.is_untagged_hd(frame) for frame, _ in parts.values()),
        )
        is_dark = max(part.bits for part in first.format.components) == 16 and video._is_nearly_black()
        return dataclasses.replace(video, warnings=[*cuts, *size_changes(sizes), *[NEARLY_BLACK] * is_dark])

    def _is_nearly_black(self) -> bool:
        with suppress(Unreadable):  # Damage is reported by the read that meets it.
            return is_nearly_black(self.pictures(landmarks(self.info.frames), self.info.size_for(None)))
        return False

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
        """Yield each of `pictures` with the size that its frame has by itself."""
        if self.path.stat().st_size != self.file_size:
            raise Unreadable(self.path, "has changed since it was indexed")
        crop, turn = Crop(*self.crop), (self.transposed, self.flipped_axes)
        screen = display.Display(self.info, crop, *turn, self.transfer, self.assume_bt709, self.ignore_alpha)
        for number, frame in zip(wanted, self._progressive_frames(wanted), strict=True):
            aspect = self.pixel_aspects[bisect.bisect_right(self.aspect_starts, number) - 1]
            yield (
                screen.picture(frame, aspect, size),
                display.shown_size(frame, crop, aspect, self.transposed),
            )

    def _progressive_frames(self, wanted: Sequence[int]) -> Iterator[av.VideoFrame]:
        """Decode the wanted frames alone, until an interlaced one needs its neighbours too."""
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


def _whole_frames(path: Path, found: Survey) -> tuple[PacketTable, list[str]]:
    """Return the table without the frames that a cut has spoilt, and a warning if the file is cut."""
    table, is_cut = found.table, found.listing.is_cut
    if (
        found.stated.is_stream and not is_cut
    ):  # Its packets may state no length, and then only the decoder can tell.
        is_cut = _decode_one(path, found, table, int(table.packets.argmax())) is None
    if not is_cut:
        return table, []
    # Frames that are stored early are shown after some that were lost.
    whole = len(table.packets) - found.reorder_depth - (found.stated.is_stream or found.listing.last_is_torn)
    if whole < 1:
        raise Unreadable(path, "is cut short after 0 frames. Copy it again, or remove it")
    return table.first(whole), [f"is cut short: it ends inside a packet. Its {whole} whole frames are used"]


def _parts(path: Path, found: Survey, table: PacketTable) -> dict[int, tuple[av.VideoFrame, float]]:
    """Return, for each frame at which the size may change, a frame of that kind and its pixels' aspect."""
    parts, headers = {0: (found.first, found.stated.pixel_aspect)}, found.listing.headers
    kinds = {header: parts[0] for packet, header in headers.items() if packet <= table.key(0).packet}
    for number in np.flatnonzero(np.isin(table.packets, list(headers))).tolist():
        header = headers[int(table.packets[number])]
        if number and header not in kinds and len(kinds) < MAX_HEADERS:
            kinds[header] = _decode_one(path, found, table, number) or parts[0]
        if number and header in kinds:
            parts[number] = kinds[header]
    return parts


def _decode_one(
    path: Path, found: Survey, table: PacketTable, number: int
) -> tuple[av.VideoFrame, float] | None:
    """Return a frame and its pixels' aspect, or None if it is damaged."""
    with suppress(Unreadable), Decoder(path, table, found.reorder_depth, found.by_timestamps) as decoder:
        frame = next(decoder.frames([number]))
        aspect = float(decoder.context.sample_aspect_ratio or 1)
        # The container's word counts for as long as the codec's stays the same.
        return frame, found.stated.pixel_aspect if aspect == found.stated.coded_pixel_aspect else aspect
    return None


def size_changes(sizes: dict[int, Size]) -> list[str]:
    """Return a warning if the sizes differ. They are given by rising frame number, from frame 0 on."""
    changes, current = [], sizes[0]
    for number, size in sizes.items():
        if size != current:
            changes.append(f"{size[1]}x{size[0]} at frame {number}")
            current = size
    if not changes:
        return []
    first = f"{sizes[0][1]}x{sizes[0][0]}"
    return [f"changes its size from {first} to {first_few(changes)}. Those frames are fitted into {first}"]


def indexed_video(path: str | os.PathLike[str]) -> Video:
    """Index a video file, or recall it if it is among the latest."""
    return Video.recall(Path(path))
