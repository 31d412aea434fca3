"""What a prepared video's comment says about the recording and the settings that it was made from."""

import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ds_train.data.media.containers import open_video
from ds_train.data.media.frame_folder import is_picture
from ds_train.data.order import stable_hash
from ds_train.errors import Unreadable
from ds_train.storage.digests import digest_of

MARK = "ds-train prepare "
_COMMENT = re.compile(rf"{MARK}of ([0-9a-f]+):(.*)", re.DOTALL)


@dataclass(frozen=True)
class Provenance:
    place: str
    """A hash of the source's path."""
    recipe: dict[str, Any]
    """The settings, and the version of the way in which frames are read."""
    name: str | None = None
    """The source's last name."""
    content: str | None = None
    """A hash of the source's bytes."""
    stamp: str | None = None
    """While the source's `stamp_of` is this, its bytes are as they were, and need not be read."""

    def to_comment(self) -> str:
        details = {key: value for key, value in asdict(self).items() if key != "place" and value is not None}
        return f"{MARK}of {self.place}:{json.dumps(details)}"


def read_provenance(video: Path) -> Provenance | None:
    """Return what a video was made from, or None if `prepare` did not make it."""
    try:
        with open_video(video, skip_frame="all") as (container, _):
            if not (match := _COMMENT.fullmatch(container.metadata.get("comment", ""))):
                return None
        details = json.loads(match[2])
    except (OSError, Unreadable, ValueError):
        return None
    try:
        return Provenance(match[1], **details)
    except TypeError:  # Details in a form that we do not know make the video outdated, but it is still ours.
        return Provenance(match[1], recipe={})


def place_of(source: Path) -> str:
    return f"{stable_hash(os.path.realpath(source)):x}"


def files_of(source: Path) -> list[Path]:
    """List a frame folder's pictures, or else the one file."""
    if not source.is_dir():
        return [source]
    return sorted(path for path in source.iterdir() if is_picture(path.name) and path.is_file())


def content_of(files: list[Path]) -> str:
    """Hash the bytes of these files and, since they order the frames, the names of several."""
    names = [path.name for path in files] if files[1:] else []
    return f"{digest_of(files)}{stable_hash(ascii(names)):x}"


def stamp_of(files: list[Path]) -> str:
    """Hash what the file system knows of these files. No copy keeps an inode and its time of change."""
    states = ((path.name, path.stat()) for path in files)
    known = [
        (name, state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for name, state in states
    ]
    return f"{stable_hash(ascii(known)):x}"
