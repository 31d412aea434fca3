"""`ds-train scan` decodes every frame of every recording, to find the broken ones before training does.

A recording is a video, a folder of frames or an HDF5 file. On request, the scan also checks that the optional
decord backend reads each video as the default backend, PyAV, does.
"""

import base64
import io
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from ds_train.data.finding import base_of, find_contents
from ds_train.data.index import load_index
from ds_train.data.media.decord_video import DecordVideo, decord_limitation, require_decord
from ds_train.data.media.packets import PacketTable
from ds_train.data.media.recording import Recording, Size, VideoInfo, os_errors_explained, resized
from ds_train.data.media.video import Video, size_changes
from ds_train.data.order import evenly_spaced
from ds_train.data.progress import with_progress
from ds_train.data.sampling import Sampling
from ds_train.errors import Unreadable
from ds_train.storage.workers import WorkerDied, in_parallel, report_alive

THUMBNAIL_SIZE = 160
MAX_THUMBNAILS = 96
COMPARED_FRAMES = 12
COMPARED_SIZE = 16, 16
TOLERANCE = 12
"""How far a pixel may differ, out of 255, at `COMPARED_SIZE`. Two versions of FFmpeg differ by less."""


@dataclass
class Finding:
    """What the scan found out about one file. A "short" recording has too few frames for one clip."""

    name: str
    status: Literal["usable", "short", "broken", "ignored"]
    reason: str | None = None
    """Why the file is not usable, as the rest of a sentence that starts with its name."""
    info: VideoInfo | None = None
    notes: list[str] = field(default_factory=list)
    """Remarks on the recording. Unlike `warnings`, the report groups them by their text."""
    decord: str | None = None
    """How decord's frames differ from PyAV's, if they do."""
    thumbnail: bytes | None = None
    """The middle frame as a JPEG, if the recording is on the contact sheet."""
    warnings: list[str] = field(default_factory=list)


def scan(
    root: Path, sampling: Sampling, *, decord: bool, jobs: int | None, assume_bt709: bool
) -> list[Finding]:
    """Return a finding for each file under `root`. `sampling` describes the clip that must fit in each."""
    if decord:
        require_decord()
    contents = find_contents(root)
    entries = load_index(root, contents.recordings, jobs=jobs, warn=False)
    # A recording counts as broken until it has been read to its end.
    findings = {entry.name: Finding(entry.name, "broken", entry.problem) for entry in entries}
    recordings = {
        entry.name: entry.recording(base_of(root)).assuming_bt709(assume_bt709)
        for entry in entries
        if not entry.problem
    }
    names = list(recordings)
    on_sheet = {names[number] for number in evenly_spaced(MAX_THUMBNAILS, len(names))}

    results = in_parallel(lambda name: _decode_all(recordings[name], name in on_sheet), names, jobs)
    with closing(results):
        for name, result in with_progress(results, len(names), "Reading"):
            finding = findings[name]
            finding.info = info = recordings[name].info
            if problem := result.reason if isinstance(result, WorkerDied) else result.get("problem"):
                finding.reason, finding.warnings = problem, recordings[name].warnings
                continue
            finding.reason = sampling.why_no_clip(info, info.frames) if info.fps or not sampling.fps else None
            finding.status = "short" if finding.reason else "usable"
            finding.notes, finding.warnings = result["notes"], result["warnings"]
            finding.thumbnail = base64.b64decode(result["tile"]) or None

    if decord:
        videos = {name: video for name, video in recordings.items() if isinstance(video, Video)}
        names = [name for name in videos if findings[name].status != "broken"]
        with closing(in_parallel(lambda name: _compare_with_decord(videos[name]), names, jobs)) as results:
            for name, result in with_progress(results, len(names), "Comparing with decord"):
                findings[name].decord = result.reason if isinstance(result, WorkerDied) else result
    ignored = (Finding(name, "ignored", reason) for name, reason in sorted(contents.ignored.items()))
    return [*findings.values(), *ignored]


def _decode_all(recording: Recording, on_sheet: bool) -> dict[str, Any]:
    """Decode every frame in a worker process, and return what was found in a form that JSON can hold."""
    info, thumbnail = recording.info, io.BytesIO()
    short_side, long_side = sorted((info.height, info.width))
    size = info.size_with_short_side(max(1, THUMBNAIL_SIZE * short_side // long_side))
    sizes: dict[int, Size] = {}  # By frame number: the first size, and each change of size.
    try:
        for number, (picture, frame_size) in enumerate(_pictures_and_sizes(recording, size)):
            if frame_size != next(reversed(sizes.values()), None):
                sizes[number] = frame_size
            if on_sheet and number == info.frames // 2:
                Image.fromarray(picture).save(thumbnail, "JPEG", quality=95)
    except Unreadable as error:
        return {"problem": error.reason}
    return {
        "notes": recording.notes(),
        # The index may have missed a change of size: it looks only at key frames, and in the usual codecs.
        "warnings": list(dict.fromkeys(recording.warnings + size_changes(sizes))),
        "tile": base64.b64encode(thumbnail.getvalue()).decode(),
    }


def _pictures_and_sizes(recording: Recording, size: Size) -> Iterator[tuple[np.ndarray, Size]]:
    """Yield each frame resized to `size`, with its original size. Only a video reports a size that varies."""
    if isinstance(recording, Video):
        with os_errors_explained(recording.path):
            yield from recording.pictures_and_sizes(range(recording.info.frames), size)
    else:
        yield from ((picture, size) for picture in recording.stream(size))


def _compare_with_decord(video: Video) -> str | None:
    """Say how decord's frames differ from PyAV's, or return None if they agree.

    It compares frames from all over the video, and reaches each by a seek, as training does.
    """
    if reason := decord_limitation(video):
        return f"{reason}, so PyAV reads it instead"
    # decord's FFmpeg prints every message it has. This silences only the current worker process.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    info = video.info
    # decord goes wrong at a key frame and just before it if the video has open GOPs (groups of pictures), in
    # which frames refer across a key frame. These are the frame numbers of the second to fourth key frames.
    keys = PacketTable.unpack(video.table).keys[1:4, 0].tolist()
    numbers = {*evenly_spaced(COMPARED_FRAMES, info.frames), *keys, *(key - 1 for key in keys)}
    for number in sorted(numbers | {info.frames - 1}):
        report_alive()
        try:
            picture = DecordVideo.of(video).decode([number])[0]
        except Unreadable as error:
            return error.reason
        if picture.shape[:2] != (info.height, info.width):
            return f"is {info.width}x{info.height}, but decord gives {picture.shape[1]}x{picture.shape[0]}"
        nearby = range(max(0, number - 3), min(info.frames, number + 4))
        pyav_frames = video.stream((info.height, info.width), nearby)
        differences = (np.abs(_downscaled(frame) - _downscaled(picture)) for frame in pyav_frames)
        errors = dict(zip(nearby, differences, strict=True))
        closest = min(nearby, key=lambda neighbour: errors[neighbour].mean())
        if errors[closest].mean() < errors[number].mean() / 2:
            return f"has another picture at frame {number}: decord gives frame {closest}"
        if (worst := errors[number].max()) > TOLERANCE:
            return f"has another picture at frame {number}: decord is off by up to {worst} of 255"
    return None


def _downscaled(picture: np.ndarray) -> np.ndarray:
    return resized(Image.fromarray(picture), COMPARED_SIZE).astype(np.int16)
