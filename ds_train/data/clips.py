"""Defines `VideoFolder`, the data set of clips from videos, folders of frames and HDF5 files.

Each recording is divided into segments, which are ranges of frames that no clip may cross. A recording is one
segment unless `scene_length` is set. Every segment gives a fixed number of clips, and a sample's index counts
through the clips of all segments.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from ds_train.data.finding import base_of, find_recordings, shown_name, without_media_suffix
from ds_train.data.framing import Framing, Resize, Sides
from ds_train.data.index import Entry, load_index
from ds_train.data.media.decord_video import DecordVideo, decord_limitation, require_decord
from ds_train.data.media.recording import Recording, VideoInfo
from ds_train.data.media.video import Video
from ds_train.data.notices import listed, warn_once
from ds_train.data.order import stable_hash
from ds_train.data.sampling import Sampling
from ds_train.errors import Unreadable, UserError
from ds_train.registry import DATASETS
from ds_train.storage.workers import TIMEOUT_SECONDS, call_with_timeout

MAX_CLIP_BYTES = 4 << 30
GOLDEN_RATIO = (5**0.5 - 1) / 2

Share = Annotated[float, Field(ge=0, le=1)]


@DATASETS.register_module()
class VideoFolder:
    """A data set of clips of equal length and size, from the recordings that `root` holds or lists.

    A sample is `{"video": uint8 (T, H, W, C)}`. The arguments set a clip's frames (`num_frames` to
    `source_fps`), its picture (`size` to `grey`), which clips there are (`clips_per_video` to `share`), and
    how files are read. docs/data.md describes each argument.
    """

    def __init__(
        self,
        root: Path,
        num_frames: PositiveInt = 25,
        stride: PositiveInt = 1,
        random_stride: bool = False,
        fps: PositiveFloat | None = None,
        source_fps: PositiveFloat | None = None,
        size: Sides = 256,
        resize: Resize = "cover",
        random_crop: bool = False,
        random_flip: bool = False,
        grey: bool = False,
        clips_per_video: PositiveInt | None = None,
        clip_step: PositiveInt | None = None,
        span: tuple[Share, Share] = (0.0, 1.0),
        scene_length: PositiveInt | None = None,
        val_share: Annotated[float, Field(gt=0, lt=1)] | None = None,
        max_videos: PositiveInt | None = None,
        share: Annotated[float, Field(gt=0, le=1)] = 1.0,
        backend: Literal["pyav", "decord"] = "pyav",
        assume_bt709: bool = True,
        timeout: PositiveFloat = TIMEOUT_SECONDS,
        training: bool = True,
    ) -> None:
        self.framing = Framing.of(size, resize, grey=grey)
        if num_frames * math.prod(self.framing.size) * 3 > MAX_CLIP_BYTES:
            raise UserError(f"A clip of {num_frames} frames of size {size} is beyond the limit of 4 GiB.")
        if span[0] >= span[1]:
            raise UserError(f"span={span} is empty. Give the start and the end as shares, such as (0, 0.8).")
        if clips_per_video and clip_step:
            raise UserError("clips_per_video and clip_step both set the number of clips. Set one.")
        if backend == "decord":
            require_decord()
        self.root, self.base, self.training = Path(root), base_of(Path(root)), training
        self.sampling = Sampling(num_frames, stride, fps, random_stride and training)
        self.random_crop, self.random_flip = random_crop and training, random_flip and training
        self.clips_per_video, self.clip_step = clips_per_video, clip_step
        self.span, self.scene_length, self.source_fps = span, scene_length, source_fps
        self.backend, self.assume_bt709, self.timeout = backend, assume_bt709, timeout
        names = self._choose_videos(find_recordings(self.root), val_share, max_videos)
        self._build_tables(load_index(self.root, names, patience=timeout))
        self.subset = None if share == 1 else self._choose_clips(share)

    def _choose_videos(self, names: list[str], val_share: float | None, limit: int | None) -> list[str]:
        """Keep the recordings on this side of the training/validation split, and at most `limit` of them.

        Both choices go by a hash of each name alone, so adding files moves no other file across the split.
        """
        if val_share:
            total = len(names)
            names = [name for name in names if (split_fraction("split", name) < val_share) != self.training]
            if not names:
                raise UserError(
                    f"val_share={val_share:g} leaves none of the {total} recordings in {self.root} for "
                    f"{'training' if self.training else 'validation'}. Change it, or split in time with span."
                )
        if limit:
            names = sorted(sorted(names, key=lambda name: split_fraction("cap", name))[:limit])
        return names

    def _build_tables(self, entries: list[Entry]) -> None:
        """Build the tables that map a sample's index to its clip, and warn of unusable recordings.

        `lines` joins the serialised index entries of the usable recordings, and `line_ends` has their
        boundaries. `segments` has a row for each segment: its recording's line, first frame, end and
        number of clips. `clip_ends` is the running total of clips.

        These are a few flat arrays because a forked worker copies every memory page of Python objects that it
        reads.
        """
        lines: list[bytes] = []
        rows, problems, decord_fallbacks = [], [], []
        for entry in entries:
            problem = entry.problem
            if problem is None:
                info = (recording := self._recording(entry)).info
                segments = self._segments_of(info)
                problem = self.sampling.why_no_clip(info, len(segments[0]))
            if problem:
                problems.append(f"{shown_name(self.root, entry.name)} {problem}.")
                continue
            if self.backend == "decord" and isinstance(recording, Video):
                decord_fallbacks.append(f"{entry.name} {decord_limitation(recording)}.")
            for segment in segments:
                rows.append((len(lines), segment.start, segment.stop, self._count_clips(info, len(segment))))
            lines.append(entry.to_line())
        if not lines:
            raise UserError(listed(f"Nothing in {self.root} can be used:", problems))
        warn_once(f"{len(problems)} of {len(entries)} recordings in {self.root} are left out:", problems)
        warn_once(f"decord would misread some videos in {self.root}, so PyAV reads them:", decord_fallbacks)
        self.lines, self.line_ends = b"".join(lines), np.cumsum([0, *map(len, lines)])
        self.segments = np.array(rows, dtype=np.int64)
        self.clip_ends = self.segments[:, 3].cumsum()

    def _segments_of(self, info: VideoInfo) -> list[range]:
        """List a recording's segments within `span`, the longest first, and otherwise in order."""
        # The 1e-9 keeps a product such as 0.29 * 100 = 28.999... from being rounded down.
        first, end = (math.floor(share * info.frames + 1e-9) for share in self.span)
        length = self.scene_length or info.frames
        cuts = [first, *range((first // length + 1) * length, end, length), end]
        return sorted(map(range, cuts, cuts[1:]), key=len, reverse=True)

    def _frames_between_clips(self, info: VideoInfo) -> int:
        """Return the frames between the starts of two clips. By default, clips do not overlap."""
        return self.clip_step or max(1, round(self.sampling.num_frames * self.sampling.spacing(info)))

    def _count_clips(self, info: VideoInfo, length: int) -> int:
        """Count the clips that a segment of `length` frames gives in one epoch."""
        starts = self.sampling.starts(info, length)
        if self.clips_per_video is None or not starts:
            return math.ceil(starts / self._frames_between_clips(info))
        return self.clips_per_video if self.training else min(self.clips_per_video, starts)

    def _choose_clips(self, share: float) -> np.ndarray:
        """Return the indices of a `share` of all clips, spread evenly over each recording.

        A larger share contains all clips of a smaller share.
        """
        names, counts = self.names(), self.segments[:, 3]
        rows = self.segments.tolist()
        offsets = [split_fraction(f"share {first}", names[line]) for line, first, *_ in rows]
        numbers = np.arange(counts.sum()) - np.repeat(self.clip_ends - counts, counts)
        # Multiples of the golden ratio spread evenly over [0, 1), so the lowest keys are spread evenly too.
        sort_keys = (np.repeat(offsets, counts) + numbers * GOLDEN_RATIO) % 1
        return np.sort(sort_keys.argsort(kind="stable")[: max(1, round(share * len(sort_keys)))])

    def __len__(self) -> int:
        return int(self.clip_ends[-1]) if self.subset is None else len(self.subset)

    def names(self) -> list[str]:
        """List the recordings, relative to the root so that a run can resume after it has moved."""
        return [self._entry(line).name for line in range(len(self.line_ends) - 1)]

    def describe(self, index: int) -> str:
        """Return the path of the recording that a sample comes from."""
        return str(self.base / self._locate(index)[0].name)

    def sources(self) -> Iterator[tuple[Path, range]]:
        """Yield each path with a range of frames that clips can come from, for `check_disjoint`."""
        for line, rows in itertools.groupby(range(len(self.segments)), key=lambda row: self.segments[row, 0]):
            recording = self._recording(self._entry(int(line)))
            parts = [part for row in rows for part in self._frames_in_use(recording.info, row)]
            for frames in self.sampling.as_frames(recording, parts):
                yield recording.path, frames

    def _frames_in_use(self, info: VideoInfo, row: int) -> list[range]:
        """Return the frames that a segment's clips can use: all, or if held out, each clip's own."""
        _, first, end, clips = self.segments[row].tolist()
        chosen: Sequence[int] = range(clips)
        if self.subset is not None:
            offset = self.clip_ends[row] - clips
            low, high = np.searchsorted(self.subset, [offset, offset + clips])
            chosen = (self.subset[low:high] - offset).tolist()
        if self.training:
            return [range(first, end)] if chosen else []
        starts = (first + self._fixed_start(info, end - first, clip, clips) for clip in chosen)
        return [range(start, start + self.sampling.extent(info)) for start in starts]

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        entry, segment, clip, clips = self._locate(index)
        recording = self._recording(entry)
        position = self._start_fraction(recording.info, len(segment), clip, clips)
        frames = self.sampling.frames(recording, segment, position)
        resized = self.framing.resized(recording.info)
        try:
            video = call_with_timeout(self.timeout, lambda: recording.read(frames, resized))
        except TimeoutError:
            raise Unreadable(recording.path, f"gave no clip within {self.timeout:g} seconds") from None
        video = self.framing.crop(video, at_random=self.random_crop)
        return {"video": video.flip(2) if self.random_flip and torch.rand(()) < 0.5 else video}

    def _locate(self, index: int) -> tuple[Entry, range, int, int]:
        """Return a sample's index entry, its segment, its number there, and the segment's clip count."""
        index = range(len(self))[index] if self.subset is None else self.subset[index]
        row = np.searchsorted(self.clip_ends, index, side="right")
        line, first, end, clips = self.segments[row].tolist()
        return self._entry(line), range(first, end), int(index - self.clip_ends[row] + clips), clips

    def _entry(self, line: int) -> Entry:
        entry = Entry.from_line(self.lines[self.line_ends[line] : self.line_ends[line + 1]])
        assert entry is not None
        return entry

    def _recording(self, entry: Entry) -> Recording:
        """Rebuild an entry's recording, with `source_fps`, `assume_bt709` and `backend` applied."""
        recording = entry.recording(self.base)
        if not isinstance(recording, Video):
            info = dataclasses.replace(recording.info, fps=self.source_fps or recording.info.fps)
            return dataclasses.replace(recording, info=info)
        video = recording.assuming_bt709(self.assume_bt709)
        return DecordVideo.of(video) if self.backend == "decord" and not decord_limitation(video) else video

    def _start_fraction(self, info: VideoInfo, length: int, clip: int, clips: int) -> float:
        """Return where clip number `clip` of `clips` starts, as a fraction of the possible starts.

        A training clip starts at random within its own part of the segment, and a held-out clip at a fixed
        frame.
        """
        if self.training:
            return (clip + float(torch.rand((), dtype=torch.float64))) / clips
        return (self._fixed_start(info, length, clip, clips) + 0.5) / self.sampling.starts(info, length)

    def _fixed_start(self, info: VideoInfo, length: int, clip: int, clips: int) -> int:
        """Return the first frame of a held-out clip, counted from the start of its segment."""
        if self.clips_per_video:
            return (self.sampling.starts(info, length) - 1) * clip // max(1, clips - 1)
        return clip * self._frames_between_clips(info)


def split_fraction(purpose: str, name: str) -> float:
    """Hash a recording's name to [0, 1), so that its split never changes.

    Each `purpose` gives an independent hash. The name's ending is ignored, so re-encoding keeps the split.
    """
    return stable_hash(purpose, without_media_suffix(name)) / 2**63
