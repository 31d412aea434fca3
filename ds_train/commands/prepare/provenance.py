"""Records in a prepared video's MP4 comment which source and which settings it was made from.

`prepare` reads this provenance back, to skip videos that are up to date and to replace only its own.
"""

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

COMMENT_PREFIX = "ds-train prepare "
_COMMENT = re.compile(rf"{COMMENT_PREFIX}of ([0-9a-f]+):(.*)", re.DOTALL)
"""Its groups are `Provenance.place`, and the other fields as JSON."""


@dataclass(frozen=True)
class Provenance:
    """The source and the settings of one prepared video."""

    place: str
    """A hash of the source's path."""
    recipe: dict[str, Any]
    """The settings, and the version of the way in which frames are read."""
    name: str | None = None
    """The source's file or folder name, without the folders above it."""
    content: str | None = None
    """A hash of the source's bytes."""
    stamp: str | None = None
    """The source's `stat_hash`. While that is unchanged, so are its bytes, which then need not be read."""

    def to_comment(self) -> str:
        details = {key: value for key, value in asdict(self).items() if key != "place" and value is not None}
        return f"{COMMENT_PREFIX}of {self.place}:{json.dumps(details)}"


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
    except TypeError:  # With fields that we do not know, the video is still ours, but counts as outdated.
        return Provenance(match[1], recipe={})


def path_hash(source: Path) -> str:
    return f"{stable_hash(os.path.realpath(source)):x}"


def files_of(source: Path) -> list[Path]:
    """List the pictures of a frame folder. Any other source is one file."""
    if not source.is_dir():
        return [source]
    return sorted(path for path in source.iterdir() if is_picture(path.name) and path.is_file())


def content_hash(files: list[Path]) -> str:
    """Hash the bytes of these files. If there are several, hash their names too, which order the frames."""
    names = [path.name for path in files] if files[1:] else []
    return f"{digest_of(files)}{stable_hash(ascii(names)):x}"


def stat_hash(files: list[Path]) -> str:
    """Hash the names, inodes, sizes and times of these files. A copy never keeps the inode and the ctime."""
    stats = ((path.name, path.stat()) for path in files)
    facts = [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    return f"{stable_hash(ascii(facts)):x}"
