"""Finds the recordings that a folder holds or a list file names."""

import csv
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ds_train.data.media import frame_array, frame_folder
from ds_train.data.notices import listed, warn_once
from ds_train.errors import UserError

VIDEO_SUFFIXES = tuple(
    f".{each}"
    for each in re.findall(
        r"\w+",
        "3g2 3gp asf avi divx dv f4v flv gif h264 h265 hevc ivf m2t m2ts m2v m4v mkv mov mp4 mpeg mpg mts "
        "mxf nut ogv qt rm rmvb ts vob webm wmv y4m",
    )
)
FILE_SUFFIXES = VIDEO_SUFFIXES + frame_array.SUFFIXES
LIST_SUFFIXES = (".csv", ".list", ".lst", ".tsv", ".txt")
LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")
DOCUMENT_SUFFIXES = LIST_SUFFIXES + tuple(
    f".{ending}"
    for ending in re.findall(r"\w+", "db ini json jsonl lock log md pdf py sh srt vtt xlsx xml yaml yml")
)
"""Of files that hold no footage. Only `scan` mentions them."""
MAX_LIST_BYTES = 1 << 30
HEADING = re.compile(
    r"(?:^|[,;|\t]) *[\"']?"
    r"(?:(?:video|file|clip|frame|folder|dir|directory|recording|source|path|name|id|label|class)s?[ _-]?)+"
    r"[\"':]? *(?:$|[,;|\t])",
    re.IGNORECASE,
)
"""Finds a cell, such as video_path, that heads a list's column."""

DOCUMENT = "is a document"


@dataclass(frozen=True)
class Contents:
    """What a root holds. Names are below `base_of(root)`, in an order that no file system changes."""

    recordings: list[str] = field(default_factory=list)
    ignored: dict[str, str] = field(default_factory=dict)
    """The other files, each with the reason."""

    def ignored_media(self) -> list[str]:
        """Return a sentence on each ignored file that may hold footage."""
        return [f"{name} {reason}." for name, reason in sorted(self.ignored.items()) if reason != DOCUMENT]


def base_of(root: Path) -> Path:
    """The folder that names start from."""
    return root if root.is_dir() else root.parent


def shown_name(root: Path, name: str) -> str:
    """Return a recording's name for a message. A root that is a folder of frames has only "." for one."""
    return str(root) if name == "." else name


def find_recordings(root: Path) -> list[str]:
    """Return the names of a root's recordings, and log the files that are passed over."""
    contents = find_contents(root)
    warn_once(f"Some of what {root} holds is ignored:", contents.ignored_media())
    return contents.recordings


def find_contents(root: Path) -> Contents:
    """Sort what a root holds or lists into recordings and ignored files."""
    if not os.path.exists(root):  # noqa: PTH110 (`Path.exists` raises where it may not look)
        raise UserError(f"{root} does not exist. Name a folder of videos, a list file or one video.")
    if root.is_dir():
        if not (contents := _walk(root)).recordings:
            heading = (
                f"{root} holds no videos, numbered pictures or HDF5 files. "
                f"Files are known by ending: {' '.join(FILE_SUFFIXES)}."
            )
            raise UserError(listed(heading, contents.ignored_media()))
        return contents
    return _read_list(root) if root.suffix.lower() in LIST_SUFFIXES else Contents([root.name])


def stem(name: str) -> str:
    """What stays of a name when its recording is encoded anew."""
    while name.lower().endswith(FILE_SUFFIXES):
        name = name.rpartition(".")[0]
    return name


def _walk(root: Path) -> Contents:
    contents = Contents()
    seen: set[str] = set()
    closed: list[OSError] = []
    for folder, folders, names in os.walk(root, followlinks=True, onerror=closed.append):
        if (real := os.path.realpath(folder)) in seen:  # A link back into the tree.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in LITTER)
        place = Path(folder).relative_to(root)
        names = [name for name in names if not name.startswith(".")]
        files = {name for name in names if name.lower().endswith(FILE_SUFFIXES)}
        contents.recordings.extend(str(place / name) for name in files)
        longest = max(map(len, frame_folder.sequences(names)), default=0)
        # Numbered pictures beside as many videos are their thumbnails.
        if holds_frames := longest > len(files):
            contents.recordings.append(str(place))
        for name in names:  # A folder of frames names its own stray pictures, also when a list gives it.
            if name not in files and not (holds_frames and frame_folder.is_picture(name)):
                contents.ignored[str(place / name)] = _why_ignored(name, numbered=longest > 0)
    contents.recordings.extend(str(Path(error.filename).relative_to(root)) for error in closed)  # Unreadable.
    contents.recordings.sort()
    return contents


def _why_ignored(name: str, *, numbered: bool) -> str:
    if frame_folder.is_picture(name):
        return "is taken for a video's thumbnail" if numbered else "is a picture of no numbered sequence"
    return DOCUMENT if name.lower().endswith(DOCUMENT_SUFFIXES) else "has no ending of a known recording"


def _read_list(path: Path) -> Contents:
    """Read one recording a line, among other cells such as labels. A missing one keeps its place."""
    lines = dict(_lines(path))
    names = {number: _name_on(line, path.parent, f"{path}, line {number},") for number, line in lines.items()}
    if (first := next((number for number, name in names.items() if name), None)) is None:
        raise UserError(
            f"{path} names no recording. Give one path a line, absolute or relative to that file."
        )
    # Above the first line that gives a recording, a missing one must be told from a title and a header.
    above = [number for number in lines if number < first]
    header = max((number for number in above if _is_header(lines[number])), default=0)
    has_folders = any(name and not name.lower().endswith(FILE_SUFFIXES) for name in names.values())
    ignored = {}
    for number in above:
        line, stands_apart = lines[number], number < header or number + 1 not in lines
        if number == header:
            del names[number]
            if has_folders and not re.search(r"[,;|\t]", line):  # A folder, too, may be called "frames".
                ignored[f"Line {number}, {line!r},"] = "names no file, and is taken for a header"
        elif not (0 < header < number or _is_like_a_path(line) or (has_folders and not stands_apart)):
            del names[number]
            ignored[f"Line {number}, {line!r},"] = "names no file, and is taken for a title"
    longest_first = sorted((name or lines[number] for number, name in names.items()), key=len)[::-1]
    return Contents(sorted({os.path.normpath(name): name for name in longest_first}.values()), ignored)


def _is_header(line: str) -> bool:
    return bool(HEADING.search(line)) and not _is_like_a_path(line)


def _is_like_a_path(line: str) -> bool:
    """Tell whether a line starts with one word that has a folder or an ending, as in "walks/take_1,7"."""
    word = re.split(r"[,;|\t]| +[0-9]", line, maxsplit=1)[0].strip("\"' ")
    return " " not in word and bool(re.search(r"[a-z].*[/\\]|[/\\].*[a-z]|\.[a-z]\w+$", word, re.IGNORECASE))


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield a list file's lines with their numbers, but for empty ones and comments."""
    if path.stat().st_size > MAX_LIST_BYTES:
        raise UserError(f"{path} is larger than 1 GiB, which is the limit for a list file.")
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    for number, line in enumerate(map(str.strip, lines), 1):
        if line.strip(',;|"\t ') and not line.startswith("#"):
            if len(line) > 10_000 or "\0" in line:
                raise UserError(
                    f"{path}, line {number}, is not a path. Save the list as UTF-8, with one a line."
                )
            yield number, line


def _name_on(line: str, base: Path, place: str) -> str | None:
    """Names may hold spaces and commas too, so of the ways to cut a line, one that gives a file wins."""
    cuts = [
        next(csv.reader([line], delimiter=each, skipinitialspace=True)) for each in ",;\t| " if each in line
    ]
    words = line.split()
    cuts += [[line], *([line.rsplit(None, labels)[0]] for labels in range(1, min(len(words), 4)))]
    named = [[_tidy(cell, base) for cell in cells if cell.strip()] for cells in cuts]
    files = [
        list(dict.fromkeys(name for name in names if name.lower().endswith(FILE_SUFFIXES))) for names in named
    ]
    present = [[name for name in names if os.path.isfile(base / name)] for names in files]  # noqa: PTH113
    if several := next((names for names in present if len(names) > 1), None):
        raise UserError(f"{place} names both {several[0]} and {several[1]}. Give each a line of its own.")
    if found := [names[0] for names in present if names]:
        return max(found, key=len)
    if missing := [names[0] for names in files if names]:
        return missing[0]
    others = (name for names in named for name in names if _may_be_a_recording(base / name))
    return max(others, key=len, default=None)


def _tidy(cell: str, base: Path) -> str:
    cell = cell.strip()
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "'\"":
        cell = cell[1:-1]
    path = PurePosixPath(os.path.expanduser(cell.replace("\\", "/")))  # noqa: PTH111
    return str(path.relative_to(base.absolute()) if path.is_relative_to(base.absolute()) else path)


def _may_be_a_recording(path: Path) -> bool:
    """Tell whether a path is a folder of frames, or a file that FFmpeg may know by its content."""
    try:
        if path.is_file():
            return not path.name.lower().endswith(DOCUMENT_SUFFIXES + frame_folder.SUFFIXES)
        return bool(frame_folder.sequences(entry.name for entry in os.scandir(path)))
    except OSError:
        return False
