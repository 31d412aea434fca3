"""`ds-train scan`: reads every frame of a collection."""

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

TILE = 160
MAX_TILES = 96
COMPARED_FRAMES = 12
COMPARED_SIZE = 16, 16
TOLERANCE = 12
"""Levels of 255, in the worst cell of that grid. Two versions of FFmpeg differ by less."""


@dataclass
class Finding:
    name: str
    status: Literal["usable", "short", "broken", "ignored"]
    reason: str | None = None
    info: VideoInfo | None = None
    notes: list[str] = field(default_factory=list)
    decord: str | None = None
    """How it disagrees with the default backend."""
    tile: bytes | None = None
    """Its middle frame as a JPEG, if it is on the contact sheet."""
    warnings: list[str] = field(default_factory=list)


def scan(
    root: Path, sampling: Sampling, *, decord: bool, jobs: int | None, assume_bt709: bool = True
) -> list[Finding]:
    if decord:
        require_decord()
    contents = find_contents(root)
    entries = load_index(root, contents.recordings, jobs=jobs, warn=False)
    findings = {entry.name: Finding(entry.name, "broken", entry.problem) for entry in entries}
    recordings = {
        entry.name: entry.recording(base_of(root)).assuming_bt709(assume_bt709)
        for entry in entries
        if not entry.problem
    }
    names = list(recordings)
    tiled = {names[number] for number in evenly_spaced(MAX_TILES, len(names))}

    with closing(
        in_parallel(lambda name: _read_all(recordings[name], name in tiled), names, jobs)
    ) as results:
        for name, result in with_progress(results, len(names), "Reading"):
            info = recordings[name].info
            if problem := result.reason if isinstance(result, WorkerDied) else result.get("problem"):
                findings[name] = Finding(name, "broken", problem, info, warnings=recordings[name].warnings)
                continue
            short = sampling.shortfall(info, info.frames) if info.fps or not sampling.fps else None
            tile = base64.b64decode(result["tile"]) or None
            findings[name] = Finding(
                name,
                "short" if short else "usable",
                short,
                info,
                result["notes"],
                tile=tile,
                warnings=result["warnings"],
            )

    if decord:
        videos = {name: each for name, each in recordings.items() if isinstance(each, Video)}
        names = [name for name in videos if findings[name].status != "broken"]
        with closing(in_parallel(lambda name: _compare(videos[name]), names, jobs)) as results:
            for name, result in with_progress(results, len(names), "Comparing with decord"):
                findings[name].decord = result.reason if isinstance(result, WorkerDied) else result
    ignored = (Finding(name, "ignored", reason) for name, reason in sorted(contents.ignored.items()))
    return [*findings.values(), *ignored]


def _read_all(recording: Recording, tiled: bool) -> dict[str, Any]:
    info, tile = recording.info, io.BytesIO()
    size = info.size_for(max(1, TILE * min(info.height, info.width) // max(info.height, info.width)))
    sizes: dict[int, Size] = {}
    try:
        for number, (picture, own) in enumerate(_pictures_and_sizes(recording, size)):
            if own != next(reversed(sizes.values()), None):
                sizes[number] = own
            if tiled and number == info.frames // 2:
                Image.fromarray(picture).save(tile, "JPEG", quality=95)
    except Unreadable as error:
        return {"problem": error.reason}
    return {
        "notes": recording.notes(),
        # The index looks for changes of size only at key frames, and in the usual codecs.
        "warnings": list(dict.fromkeys(recording.warnings + size_changes(sizes))),
        "tile": base64.b64encode(tile.getvalue()).decode(),
    }


def _pictures_and_sizes(recording: Recording, size: Size) -> Iterator[tuple[np.ndarray, Size]]:
    if isinstance(recording, Video):
        with os_errors_explained(recording.path):
            yield from recording.pictures_and_sizes(range(recording.info.frames), size)
    else:
        yield from ((picture, size) for picture in recording.stream(size))


def _compare(video: Video) -> str | None:
    """On frames all over the video, each reached by a seek, as training reaches them."""
    if reason := decord_limitation(video):
        return f"{reason}, so PyAV reads it instead"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # In this worker alone. decord's FFmpeg prints all it sees.
    info = video.info
    keys = PacketTable.unpack(video.table).keys[1:4, 0].tolist()  # Open GOPs go wrong on both sides of these.
    for number in sorted(
        {*evenly_spaced(COMPARED_FRAMES, info.frames), *keys, *(key - 1 for key in keys), info.frames - 1}
    ):
        report_alive()
        try:
            picture = DecordVideo.of(video).decode([number])[0]
        except Unreadable as error:
            return error.reason
        if picture.shape[:2] != (info.height, info.width):
            return f"is {info.width}x{info.height}, but decord gives {picture.shape[1]}x{picture.shape[0]}"
        near = range(max(0, number - 3), min(info.frames, number + 4))
        ours = video.stream((info.height, info.width), near)
        errors = dict(zip(near, (np.abs(_cells(each) - _cells(picture)) for each in ours), strict=True))
        closest = min(near, key=lambda each: errors[each].mean())
        if errors[closest].mean() < errors[number].mean() / 2:
            return f"has another picture at frame {number}: decord gives frame {closest}"
        if errors[number].max() > TOLERANCE:
            return (
                f"has another picture at frame {number}: decord is off by up to {errors[number].max()} of 255"
            )
    return None


def _cells(picture: np.ndarray) -> np.ndarray:
    return resized(Image.fromarray(picture), COMPARED_SIZE).astype(np.int16)
