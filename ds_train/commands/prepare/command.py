"""`ds-train prepare`: encodes a collection once, at training size and with frequent key frames."""

import dataclasses
import logging
import os
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ds_train.commands.prepare.provenance import (
    Provenance,
    content_of,
    files_of,
    place_of,
    read_provenance,
    stamp_of,
)
from ds_train.data.finding import base_of, find_recordings, stem
from ds_train.data.index import open_recording
from ds_train.data.media.recording import DEFAULT_FPS, os_errors_explained
from ds_train.data.media.video import Video
from ds_train.data.progress import with_progress
from ds_train.data.video_writer import write_video
from ds_train.errors import RunError, Unreadable, UserError, resource_errors_explained
from ds_train.storage.ownership import obstacle_at, outputs_of
from ds_train.storage.workers import WorkerDied, in_parallel
from ds_train.storage.writing import PARTIAL, atomic_write, folder_lock

log = logging.getLogger(__name__)

READING = 2
"""Raise it when a recording's frames come to be read differently. Earlier outputs are then outdated."""


@dataclass(frozen=True)
class Settings:
    size: int
    gop: int
    crf: int
    source_fps: float | None = None
    assume_bt709: bool = True


def prepare(source: Path, destination: Path, settings: Settings, jobs: int | None) -> None:
    names, base = find_recordings(source), base_of(source)
    if source.is_dir() and destination.resolve().is_relative_to(source.resolve()):
        raise UserError(
            f"{destination} is inside {source}, which would then hold each video twice. Name another."
        )
    sources = {name: base / name for name in names}
    counts: Counter[str] = Counter()
    with folder_lock(destination, "destination"), outputs_of("prepare", sources.values()):
        outputs = _outputs(sources, base, destination, jobs)
        # The largest go first, or one of them would end the work alone.
        order = sorted(names, key=lambda name: _size(sources[name]), reverse=True)
        work = in_parallel(lambda name: _attempt(sources[name], outputs[name], settings), order, jobs)
        try:
            for name, result in with_progress(work, len(names), "Encoding"):
                outcome, detail = ("left out", result.reason) if isinstance(result, WorkerDied) else result
                if outcome == "failed":
                    raise RunError(f"{detail} What is already encoded is kept.")
                if outcome == "left out":
                    log.warning("Left out: %s %s.", name, detail)
                counts[outcome] += 1
        finally:
            work.close()
            for output in outputs.values():  # A worker that was ended could not remove its own.
                with suppress(OSError):
                    output.with_name(f"{PARTIAL}{output.name}").unlink()
    summary = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in ("encoded", "up to date", "left out"))
    if counts["left out"] == len(names):
        raise UserError(f"Nothing in {source} could be prepared.")
    log.info("%s: %s.", destination, summary)


def _size(source: Path) -> int:
    try:
        return source.stat().st_size
    except OSError:
        return 0


def _outputs(sources: dict[str, Path], base: Path, destination: Path, jobs: int | None) -> dict[str, Path]:
    """Name each source's output: a.mov becomes a.mp4, or a.mov.mp4 if another source is called a too.

    A source keeps the output that it has, so that none is written twice when such a namesake comes or goes.
    """
    below = _below_shared_folder(base, list(sources))
    uses = Counter(stem(path).lower() for path in below.values())
    kept = {name: stem(path) if uses[stem(path).lower()] == 1 else path for name, path in below.items()}
    usual = {name: destination / f"{path.removesuffix('.mp4')}.mp4" for name, path in kept.items()}
    # Only videos whose name is not plainly one source's need to be opened, with their namesakes.
    plain = {usual[name] for name, path in below.items() if uses[stem(path).lower()] == 1}
    present = list(destination.rglob("[!.]*.mp4"))
    unclear = {stem(path.name) for path in present if path not in plain}
    unclear &= {stem(path.name) for path in usual.values()}
    earlier = _earlier_outputs([path for path in present if stem(path.name) in unclear], jobs)
    outputs: dict[str, Path] = {}
    taken: set[str] = set()
    for name, source in sources.items() if earlier else ():
        beside = usual[name].with_name(stem(usual[name].name))
        clues = [(beside.name, place_of(source)), (beside, source.name)]
        found = [path for clue in clues for path in earlier.get(clue, []) if str(path).lower() not in taken]
        if found:
            outputs[name] = usual[name] if usual[name] in found else found[0]
            taken.add(str(outputs[name]).lower())
            for spare in sorted(set(found) - {outputs[name]}):
                log.warning("%s is a second video of %s, and is not kept up to date. Remove it.", spare, name)
    for name in (name for name in sources if name not in outputs):
        output = usual[name]
        while str(output).lower() in taken:
            output = output.with_name(f"{output.name}.mp4")
        outputs[name] = output
        taken.add(str(output).lower())
    return outputs


def _earlier_outputs(paths: list[Path], jobs: int | None) -> dict[object, list[Path]]:
    """Index videos by each clue to their source: its path and, should it have moved, its name."""

    def read(path: Path) -> object:
        return dataclasses.asdict(made) if (made := read_provenance(path)) else None

    with closing(in_parallel(read, paths, jobs)) as results:
        known = {path: Provenance(**found) for path, found in results if isinstance(found, dict)}
    index: dict[object, list[Path]] = {}
    for path, made in sorted(known.items()):
        beside = path.with_name(stem(path.name))
        for clue in ((beside.name, made.place), (beside, made.name)):
            index.setdefault(clue, []).append(path)
    return index


def _below_shared_folder(base: Path, names: list[str]) -> dict[str, str]:
    """Give each source's path from the folder that holds them all."""
    paths = {name: Path(os.path.abspath(base / name)) for name in names}  # noqa: PTH100 (links stay)
    top = Path(os.path.abspath(base))  # noqa: PTH100
    if not all(top in path.parents for path in paths.values()):
        top = Path(os.path.commonpath([path.parent for path in paths.values()]))
    return {name: str(path.relative_to(top)) for name, path in paths.items()}


def _attempt(source: Path, output: Path, settings: Settings) -> tuple[str, str | None]:
    """Return the outcome for one recording, and its reason."""
    try:
        with resource_errors_explained("Lower --jobs, or use a machine with more."):
            return _update(source, output, settings)
    except Unreadable as error:
        return "left out", error.reason
    except RunError as error:
        return "failed", str(error)
    except OSError as error:
        return "failed", f"{output} cannot be written: {error.strerror or error}."


def _update(source: Path, output: Path, settings: Settings) -> tuple[str, str | None]:
    """Encode a recording unless its output is current, or was made from something else."""
    earlier = read_provenance(output) if output.exists() else None
    with os_errors_explained(source):
        stamp = stamp_of(files := files_of(source))
        content = earlier.content if earlier and earlier.stamp == stamp else content_of(files)
    recipe = dataclasses.asdict(settings) | {"reading": READING}
    made = Provenance(place_of(source), recipe, source.name, content, stamp)
    if earlier and (earlier.content, earlier.recipe) == (content, recipe):
        return "up to date", None
    if os.path.lexists(output):
        if not earlier or (earlier.place != made.place and earlier.content != content):
            return "left out", f"would replace {output}, which was not made from it"
        # A video whose details are unknown to us has no receipt that we could check.
        if output.is_symlink() or output.samefile(source) or (earlier.content and obstacle_at(output)):
            return "left out", f"would replace {output}, which is no longer as it was written"
    with atomic_write(output, known_as_ours=earlier is not None) as partial:
        _encode(source, partial, settings, made.to_comment())
    return "encoded", None


def _encode(source: Path, output: Path, settings: Settings, comment: str) -> None:
    recording = open_recording(source)  # Not from the index, which knows a file only by its size and time.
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
    times = np.append(recording.times(), info.duration)
    write_video(output, frames, info.fps, times=times, full_colour=True, comment=comment, options=options)
