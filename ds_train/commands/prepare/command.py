"""`ds-train prepare` re-encodes recordings at training size and with frequent key frames, for fast seeking.

A recording is a video, a folder of frames or an HDF5 file. Each becomes one MP4 file, whose comment says what
it was made from (see provenance.py). Running the command again encodes only what has changed.
"""

import dataclasses
import logging
import os
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ds_train.commands.prepare import provenance
from ds_train.commands.prepare.provenance import Provenance, path_hash, read_provenance
from ds_train.data.finding import base_of, find_recordings, without_media_suffix
from ds_train.data.index import open_recording
from ds_train.data.media.recording import DEFAULT_FPS, os_errors_explained
from ds_train.data.media.video import Video
from ds_train.data.progress import with_progress
from ds_train.data.video_writer import write_video
from ds_train.errors import RunError, Unreadable, UserError, resource_errors_explained
from ds_train.storage.ownership import outputs_of, why_not_writable
from ds_train.storage.workers import WorkerDied, in_parallel
from ds_train.storage.writing import PARTIAL, atomic_write, folder_lock

log = logging.getLogger(__name__)

READER_VERSION = 2
"""Increase this when frames come to be decoded differently, so that earlier outputs count as outdated."""


@dataclass(frozen=True)
class Settings:
    """The command's flags that affect the encoded videos."""

    size: int
    """The limit on the short side, in pixels."""
    gop: int
    """The length of a group of pictures: the number of frames from one key frame to the next."""
    crf: int
    """The encoder's constant rate factor. Lower is better and larger."""
    source_fps: float | None
    """The frame rate of frame folders and HDF5 files."""
    assume_bt709: bool
    """Whether HD video that names no colour matrix is read as BT.709, the colour standard of HDTV."""


def prepare(source: Path, destination: Path, settings: Settings, jobs: int | None) -> None:
    """Encode every recording of `source` into `destination`, `jobs` at a time, and log what happened."""
    names, base = find_recordings(source), base_of(source)
    if source.is_dir() and destination.resolve().is_relative_to(source.resolve()):
        raise UserError(
            f"{destination} is inside {source}, which would then hold each video twice. Name another."
        )
    sources = {name: base / name for name in names}
    counts: Counter[str] = Counter()
    with folder_lock(destination, "destination"), outputs_of("prepare", sources.values()):
        outputs = _choose_outputs(sources, base, destination, jobs)
        # The largest files go first, so that no long video is left running alone at the end.
        order = sorted(names, key=lambda name: _file_size(sources[name]), reverse=True)
        work = in_parallel(lambda name: _prepare_one(sources[name], outputs[name], settings), order, jobs)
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
            for output in outputs.values():  # A worker that was killed leaves its partial file behind.
                with suppress(OSError):
                    output.with_name(f"{PARTIAL}{output.name}").unlink()
    summary = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in ("encoded", "up to date", "left out"))
    if counts["left out"] == len(names):
        raise UserError(f"Nothing in {source} could be prepared.")
    log.info("%s: %s.", destination, summary)


def _file_size(source: Path) -> int:
    try:
        return source.stat().st_size
    except OSError:
        return 0


def _choose_outputs(
    sources: dict[str, Path], base: Path, destination: Path, jobs: int | None
) -> dict[str, Path]:
    """Choose each source's output path: a.mov becomes a.mp4, or a.mov.mp4 if another source is called a too.

    A source that already has an output keeps it, so that it is not encoded a second time when another source
    with the same stem is added or removed.
    """
    relative = _relative_paths(base, list(sources))
    stem_counts = Counter(without_media_suffix(path).lower() for path in relative.values())
    unique = {name for name, path in relative.items() if stem_counts[without_media_suffix(path).lower()] == 1}
    stems = {name: without_media_suffix(path) if name in unique else path for name, path in relative.items()}
    default = {name: destination / f"{path.removesuffix('.mp4')}.mp4" for name, path in stems.items()}

    # An existing video is opened only if its name does not show which source it belongs to, or if it has the
    # same stem as such a video.
    unambiguous = {default[name] for name in unique}
    existing = list(destination.rglob("[!.]*.mp4"))
    ambiguous = {without_media_suffix(path.name) for path in existing if path not in unambiguous}
    ambiguous &= {without_media_suffix(path.name) for path in default.values()}
    earlier = _earlier_outputs(
        [path for path in existing if without_media_suffix(path.name) in ambiguous], jobs
    )

    outputs: dict[str, Path] = {}
    taken: set[str] = set()
    for name, source in sources.items() if earlier else ():
        keys = _source_keys(default[name], path_hash(source), source.name)
        found = [path for key in keys for path in earlier.get(key, []) if str(path).lower() not in taken]
        if found:
            outputs[name] = default[name] if default[name] in found else found[0]
            taken.add(str(outputs[name]).lower())
            for spare in sorted(set(found) - {outputs[name]}):
                log.warning("%s is a second video of %s, and is not kept up to date. Remove it.", spare, name)
    for name, output in default.items():
        if name in outputs:
            continue
        while str(output).lower() in taken:
            output = output.with_name(f"{output.name}.mp4")
        outputs[name] = output
        taken.add(str(output).lower())
    return outputs


def _source_keys(output: Path, source_path_hash: str, source_name: str | None) -> list[object]:
    """Return two keys that tie an output to its source: by its path and, in case that moved, by its name."""
    without_suffix = output.with_name(without_media_suffix(output.name))
    return [(without_suffix.name, source_path_hash), (without_suffix, source_name)]


def _earlier_outputs(paths: list[Path], jobs: int | None) -> dict[object, list[Path]]:
    """Read the provenance of these videos, and index those that `prepare` made by their `_source_keys`."""

    def read(path: Path) -> object:
        return (origin.place, origin.name) if (origin := read_provenance(path)) else None

    with closing(in_parallel(read, paths, jobs)) as results:  # JSON turns each pair into a list.
        origins = {path: result for path, result in results if isinstance(result, list)}
    index: dict[object, list[Path]] = {}
    for path in sorted(origins):
        for key in _source_keys(path, *origins[path]):
            index.setdefault(key, []).append(path)
    return index


def _relative_paths(base: Path, names: list[str]) -> dict[str, str]:
    """Return each source's path relative to `base` or, if some lie outside it, to their common folder."""
    # `Path.resolve` is avoided, because it would follow symbolic links.
    paths = {name: Path(os.path.abspath(base / name)) for name in names}  # noqa: PTH100
    top = Path(os.path.abspath(base))  # noqa: PTH100
    if not all(top in path.parents for path in paths.values()):
        top = Path(os.path.commonpath([path.parent for path in paths.values()]))
    return {name: str(path.relative_to(top)) for name, path in paths.items()}


def _prepare_one(source: Path, output: Path, settings: Settings) -> tuple[str, str | None]:
    """Prepare one recording in a worker process. Return the outcome and the reason for it, if there is one.

    The outcome is "encoded", "up to date", "left out", or "failed", which stops the whole command.
    """
    try:
        with resource_errors_explained("Lower --jobs, or use a machine with more."):
            return _encode_if_outdated(source, output, settings)
    except Unreadable as error:
        return "left out", error.reason
    except RunError as error:
        return "failed", str(error)
    except OSError as error:
        return "failed", f"{output} cannot be written: {error.strerror or error}."


def _encode_if_outdated(source: Path, output: Path, settings: Settings) -> tuple[str, str | None]:
    """Encode a recording, unless its output is up to date or is a file that must not be replaced."""
    earlier = read_provenance(output) if output.exists() else None
    with os_errors_explained(source):
        stamp = provenance.stat_hash(files := provenance.files_of(source))
        content = earlier.content if earlier and earlier.stamp == stamp else provenance.content_hash(files)
    recipe = dataclasses.asdict(settings) | {"reading": READER_VERSION}
    current = Provenance(path_hash(source), recipe, source.name, content, stamp)
    if earlier and (earlier.content, earlier.recipe) == (content, recipe):
        return "up to date", None
    if os.path.lexists(output):
        if not earlier or (earlier.place != current.place and earlier.content != content):
            return "left out", f"would replace {output}, which was not made from it"
        # `why_not_writable` compares the file with the hash that was recorded when it was written.
        # A video whose provenance has no content hash has no such record.
        if output.is_symlink() or output.samefile(source) or (earlier.content and why_not_writable(output)):
            return "left out", f"would replace {output}, which is no longer as it was written"
    with atomic_write(output, known_as_ours=earlier is not None) as partial:
        _encode(source, partial, settings, current.to_comment())
    return "encoded", None


def _encode(source: Path, output: Path, settings: Settings, comment: str) -> None:
    # The cached index is avoided, because it recognises a file only by its size and time.
    recording = open_recording(source)
    if isinstance(recording, Video):
        recording = dataclasses.replace(recording, assume_bt709=settings.assume_bt709)
    else:
        fps = settings.source_fps or recording.info.fps or DEFAULT_FPS
        recording = dataclasses.replace(recording, info=dataclasses.replace(recording.info, fps=fps))
    info = recording.info
    frames = recording.stream(info.size_with_short_side(min(settings.size, info.height, info.width)))
    # "bf" turns off B-frames, which refer to later frames, and "fastdecode" turns off arithmetic coding and
    # the deblocking filter. The space that those save is not worth slower decoding.
    options = {
        "crf": str(settings.crf),
        "g": str(settings.gop),
        "bf": "0",
        "tune": "fastdecode",
        "preset": "veryfast",
        "threads": "1",
    }
    times = np.append(recording.times(), info.duration)
    write_video(output, frames, info.fps, times=times, full_colour=True, comment=comment, options=options)
