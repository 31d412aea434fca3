"""`ds-train prepare`: encodes a collection once, at training size and with frequent key frames."""

import dataclasses
import json
import logging
import os
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ds_train.data.finding import base_of, find_recordings, stem
from ds_train.data.index import Entry, load_index
from ds_train.data.media.containers import open_video
from ds_train.data.media.frame_folder import is_picture
from ds_train.data.media.recording import DEFAULT_FPS
from ds_train.data.media.video import Video
from ds_train.data.order import mix
from ds_train.data.progress import counted
from ds_train.data.video_writer import write_video
from ds_train.data.workers import Lost, in_parallel
from ds_train.data.writing import locked, written
from ds_train.errors import RunError, Unreadable, UserError

log = logging.getLogger(__name__)

MARK = "ds-train prepare "


@dataclass(frozen=True)
class Settings:
    size: int
    gop: int
    crf: int
    source_fps: float | None = None
    assume_bt709: bool = False


def prepare(source: Path, destination: Path, settings: Settings, jobs: int | None) -> None:
    names, base = find_recordings(source), base_of(source)
    if source.is_dir() and destination.resolve().is_relative_to(source.resolve()):
        raise UserError(
            f"{destination} is inside {source}, which would then hold each video twice. Name another."
        )
    outputs = {name: destination / output for name, output in _output_names(base, names).items()}
    counts: Counter[str] = Counter()
    with locked(destination, "destination"):
        entries = load_index(source, names, jobs=jobs)
        entries.sort(key=lambda entry: entry.version, reverse=True)  # Or one large file would end it alone.
        work = in_parallel(lambda entry: _encode(entry, base, outputs[entry.name], settings), entries, jobs)
        with closing(work):
            for entry, result in counted(work, len(entries), "Encoding"):
                outcome, detail = ("left out", result.reason) if isinstance(result, Lost) else result
                if outcome == "failed":
                    raise RunError(
                        f"{outputs[entry.name]} cannot be written: {detail}. The same command goes on."
                    )
                if outcome == "left out":
                    log.warning("Left out: %s %s.", entry.name, detail)
                counts[outcome] += 1
    summary = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in ("encoded", "up to date", "left out"))
    if counts["left out"] == len(entries):
        raise UserError(f"Nothing in {source} could be prepared.")
    log.info("%s: %s.", destination, summary)


def _output_names(base: Path, names: list[str]) -> dict[str, str]:
    """a.mov becomes a.mp4, or a.mov.mp4 if that is taken. Paths start at the folder that all share."""
    paths = {name: Path(os.path.abspath(base / name)) for name in names}  # noqa: PTH100 (links stay)
    top = Path(os.path.abspath(base))  # noqa: PTH100
    if not all(top in path.parents for path in paths.values()):
        top = Path(os.path.commonpath([path.parent for path in paths.values()]))
    below = {name: str(path.relative_to(top)) for name, path in paths.items()}
    uses = Counter(stem(each).lower() for each in below.values())
    kept = {name: stem(each) if uses[stem(each).lower()] == 1 else each for name, each in below.items()}
    return {name: f"{each.removesuffix('.mp4')}.mp4" for name, each in kept.items()}


def _encode(entry: Entry, base: Path, output: Path, settings: Settings) -> tuple[str, str | None]:
    """An output's comment says what it was made from, and so whether it is ours and whether it is current."""
    if entry.problem:
        return "left out", entry.problem
    origin = f"{MARK}of {mix(str((base / entry.name).resolve())):x}:"
    recipe = json.dumps([entry.version + _latest_picture(base / entry.name), dataclasses.asdict(settings)])
    if output.exists():
        if (earlier := _comment(output)).endswith(recipe):
            return "up to date", None
        if not earlier.startswith(origin) or output.samefile(base / entry.name):
            return "left out", f"would replace {output}, which was not made from it"
    recording = entry.recording(base)
    if isinstance(recording, Video):
        recording = dataclasses.replace(recording, assume_bt709=settings.assume_bt709)
    else:
        fps = settings.source_fps or recording.info.fps or DEFAULT_FPS
        recording = dataclasses.replace(recording, info=dataclasses.replace(recording.info, fps=fps))
    info = recording.info
    frames = recording.stream(info.size_for(min(settings.size, info.height, info.width)))
    # No B-frames, CABAC or deblocking: each costs more time in every epoch than it saves in space.
    options = {"crf": str(settings.crf), "g": str(settings.gop), "bf": "0", "tune": "fastdecode"}
    options |= {"preset": "veryfast", "threads": "1"}
    try:
        with written(output) as partial:
            times = np.append(recording.times(), info.duration)
            write_video(
                partial,
                frames,
                info.fps,
                times=times,
                full_colour=True,
                comment=origin + recipe,
                options=options,
            )
            with partial.open("rb") as file:
                os.fsync(file.fileno())
    except Unreadable as error:
        return "left out", error.reason
    except OSError as error:
        return "failed", error.strerror
    return "encoded", None


def _latest_picture(path: Path) -> list[int]:
    """When a folder's last one was written. The index watches only the first."""
    pictures = [each for each in path.glob("*") if is_picture(each.name) and each.exists()]
    return sorted(each.stat().st_mtime_ns for each in pictures)[-1:]


def _comment(path: Path) -> str:
    try:
        with open_video(path, skip_frame="all") as (container, _):
            return container.metadata.get("comment", "")
    except (Unreadable, OSError):
        return ""
