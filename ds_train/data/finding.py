"""Finds the recordings that a folder holds or a list file names."""

import csv
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ds_train.data.media import frame_array, frame_folder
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
MAX_LIST_BYTES = 1 << 30


def base_of(root: Path) -> Path:
    """The folder that names start from."""
    return root if root.is_dir() else root.parent


def find_recordings(root: Path) -> list[str]:
    """Their names below `base_of(root)`, in an order that no file system changes."""
    if not os.path.exists(root):  # noqa: PTH110 (`Path.exists` raises where it may not look)
        raise UserError(f"{root} does not exist. Name a folder of videos, a list file or one video.")
    if root.is_dir():
        if not (names := sorted(_walk(root))):
            raise UserError(
                f"{root} holds no videos, numbered pictures or HDF5 files. "
                f"Files are known by ending: {' '.join(FILE_SUFFIXES)}."
            )
        return names
    if root.suffix.lower() not in LIST_SUFFIXES:
        return [root.name]
    return sorted({os.path.normpath(name): name for name in sorted(_read_list(root), key=len)[::-1]}.values())


def stem(name: str) -> str:
    """What stays of a name when its recording is encoded anew."""
    while name.lower().endswith(FILE_SUFFIXES):
        name = name.rpartition(".")[0]
    return name


def _walk(root: Path) -> Iterator[str]:
    seen: set[str] = set()
    closed: list[OSError] = []
    for folder, folders, names in os.walk(root, followlinks=True, onerror=closed.append):
        if (real := os.path.realpath(folder)) in seen:  # A link back into the tree.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in LITTER)
        place = Path(folder).relative_to(root)
        files = [name for name in names if name.lower().endswith(FILE_SUFFIXES) and not name.startswith(".")]
        yield from (str(place / name) for name in files)
        # Numbered pictures beside as many videos are their thumbnails.
        if max(map(len, frame_folder.sequences(names)), default=0) > len(files):
            yield str(place)
    for error in closed:  # To be listed as unreadable.
        yield str(Path(error.filename).relative_to(root))


def _read_list(path: Path) -> Iterator[str]:
    """One recording a line, among other cells such as labels. Lines above the first are a title."""
    if path.stat().st_size > MAX_LIST_BYTES:
        raise UserError(f"{path} is larger than 1 GiB, which is the limit for a list file.")
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    begun = False
    for number, line in enumerate(map(str.strip, lines), 1):
        if line.strip(',;|"\t ') and not line.startswith("#"):
            if len(line) > 10_000 or "\0" in line:
                raise UserError(
                    f"{path}, line {number}, is not a path. Save the list as UTF-8, with one a line."
                )
            name = _name_on(line, path.parent, f"{path}, line {number},")
            if begun := begun or name is not None:
                yield name or line  # What names nothing is listed as missing.
    if not begun:
        raise UserError(
            f"{path} names no recording. Give one path a line, absolute or relative to that file."
        )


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
    return max(
        (name for names in named for name in names if _holds_frames(base / name)), key=len, default=None
    )


def _tidy(cell: str, base: Path) -> str:
    cell = cell.strip()
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "'\"":
        cell = cell[1:-1]
    path = PurePosixPath(os.path.expanduser(cell.replace("\\", "/")))  # noqa: PTH111
    return str(path.relative_to(base.absolute()) if path.is_relative_to(base.absolute()) else path)


def _holds_frames(folder: Path) -> bool:
    try:
        return bool(frame_folder.sequences(each.name for each in os.scandir(folder)))
    except OSError:
        return False
