"""Annotations that someone keeps in a spreadsheet, with a row for each action."""

import csv
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_train.data.media.recording import os_errors_explained
from ds_train.errors import UserError, joined_with_or
from ds_train.models.detection.data import times
from ds_train.models.detection.data.labels import Action, Labelled
from ds_train.models.detection.data.text import MAX_BYTES, check_size, folded, listed, read_text, tidy

MAX_ROWS = 2_000_000
MAX_COLUMNS = 200
TITLE_ROWS = 50
MISQUOTED = ["\0"]
NEEDED = ("video", "start", "end", "label")

_HOURS_AND_MINUTES = re.compile(r"(\[\$[^]]*\])?\[?h+\]?:mm?(;@)?", re.IGNORECASE)
"""A cell's number format."""
_UNIT = r"(time|timestamp|at)?(in)?(s|secs?|seconds|h+mm?ss?|mmss)?"
_PART = r"(t|time|action|segment|event)?"
HEADINGS = {
    "video": [
        r"video(file)?(name|path)?",
        r"(file|clip|recording|movie)(name|path)?|path",
        r"(video|clip|file)id|vid|name",
    ],
    "start": [rf"{_PART}(start|begin|onset|from|in){_UNIT}"],
    "end": [rf"{_PART}(end|stop|offset|finish|until|to|out){_UNIT}"],
    "label": [
        r"(action|class)?labels?(name)?",
        r"(action|class|category|activity|behaviou?r|event)(name|class|type)?",
        r"(label|class|action)(id|index)|tag",
    ],
    "subset": [r"subset|split|set"],
    "duration": [rf"video(duration|length){_UNIT}", rf"duration{_UNIT}"],
    "frames": [r"(video|total|num|n)frames|framecount"],
}
"""For each column its names in lower case, with letters and digits alone. An earlier pattern wins."""

Row = tuple[str, list[str]]
"""Its place, and its cells."""


@dataclass(frozen=True)
class _Table:
    columns: dict[str, int]
    header: list[str] | None
    rows: Iterator[Row]


def read_table(path: Path) -> list[Labelled]:
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise UserError(f"{path} is in a format that we do not read. Save it as .xlsx or .csv.")
    in_sheets = path.suffix.lower() in (".xlsx", ".xlsm")
    readings = _sheets(path) if in_sheets else _cuts(read_text(path))
    tops = [(list(itertools.islice(rows, TITLE_ROWS)), rows) for rows in readings]
    tables = [table for top, rest in tops if (table := _find_table(path, top, rest))]
    if not tables:
        raise UserError(_why_no_table(path, [row for top, _ in tops for row in top]))
    problems: list[str] = []
    videos: dict[str, Labelled] = {}
    for table in tables if in_sheets else tables[:1]:
        _add_rows(path, table, videos, problems)
    if problems:
        raise UserError(listed(f"{path} has rows that cannot be read:", problems))
    return list(videos.values())


def _cuts(text: str) -> Iterator[Iterator[Row]]:
    """The text as rows, for each separator in turn."""

    def rows(separator: str) -> Iterator[Row]:
        # Unless it is strict, a stray quotation mark swallows the rows below it.
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
        while True:
            place = f"line {reader.line_num + 1}"
            try:
                yield place, next(reader)
            except csv.Error:
                yield place, MISQUOTED
            except StopIteration:
                return

    return (_filled(rows(separator)) for separator in "\t;|, ")


def _sheets(path: Path) -> Iterator[Iterator[Row]]:
    import openpyxl  # It takes a while, and few runs need it.

    check_size(path)
    try:
        with os_errors_explained(path), warnings.catch_warnings(action="ignore"):
            with zipfile.ZipFile(path) as archive:
                if sum(each.file_size for each in archive.infolist()) > MAX_BYTES:
                    raise UserError(
                        f"{path} unpacks to more than 256 MiB, which is the limit. Save it as .csv."
                    )
            with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
                for sheet in [each for each in book.worksheets if each.sheet_state == "visible"]:
                    sheet.reset_dimensions()  # Some programs write wrong ones.
                    rows = enumerate(_as_shown(itertools.islice(sheet.iter_rows(), MAX_ROWS + 1)), 1)
                    yield _filled(iter([(f"sheet {sheet.title}, row {n}", cells) for n, cells in rows]))
    except (KeyError, SyntaxError, TypeError, ValueError, zipfile.BadZipFile):
        raise UserError(f"{path} is damaged, or is no Excel workbook. Save it again, or as .csv.") from None


def _as_shown(rows: Iterator[Sequence[Any]]) -> list[list[str]]:
    """Turn a sheet's cells into text.

    A spreadsheet stores a typed 0:25 as 25 minutes, and shows it as typed. It is read as shown, like the same
    sheet saved as CSV, unless some cell of that format turns out to hide seconds.
    """
    texts: list[list[str]] = []
    short: list[tuple[list[str], int, float]] = []
    for row in rows:
        texts.append([_text(cell.value) for cell in row])
        for column, cell in enumerate(row):
            is_time = isinstance(cell.value, datetime.time | datetime.timedelta)
            if is_time and _HOURS_AND_MINUTES.fullmatch(cell.number_format):
                short.append((texts[-1], column, times.seconds(texts[-1][column], ".")))
    if not any(seconds % 60 for _, _, seconds in short):
        for cells, column, seconds in short:
            cells[column] = f"{seconds / 60:.0f}"
    return texts


def _text(cell: object) -> str:
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    return "" if cell is None else str(cell)


def _filled(rows: Iterator[Row]) -> Iterator[Row]:
    """Without the empty rows, and the rules of a table drawn in text."""
    return ((place, list(map(tidy, cells))) for place, cells in rows if "".join(cells).strip("-=+:|` \t\xa0"))


def _headings(cells: list[str]) -> dict[str, list[int]]:
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells[:MAX_COLUMNS]]
    found = {
        column: [[n for n, name in enumerate(names) if re.fullmatch(each, name)] for each in patterns]
        for column, patterns in HEADINGS.items()
    }
    return {column: next(filter(None, places)) for column, places in found.items() if any(places)}


def _find_table(path: Path, top: list[Row], rest: Iterator[Row]) -> _Table | None:
    for number, (place, cells) in enumerate(top):
        if (found := _headings(cells)).keys() >= set(NEEDED):
            for column, (first, *others) in found.items():
                if others:
                    raise UserError(
                        f"{path}, {place}: both {cells[first]!r} and {cells[others[0]]!r} could be the "
                        f"column `{column}`. Rename one."
                    )
            columns = {column: places[0] for column, places in found.items()}
            return _Table(columns, cells, itertools.chain(top[number + 1 :], rest))
    # A header that we do not know may stand over frame numbers, so it is not passed over as a title.
    data = list(itertools.dropwhile(lambda row: sum(map(bool, row[1])) < 3, top))
    if data and len(cells := data[0][1]) >= 4 and all(map(times.looks_like_time, cells[1:3])):
        return _Table({column: n for n, column in enumerate(NEEDED)}, None, itertools.chain(data, rest))
    return None


def _why_no_table(path: Path, rows: list[Row]) -> str:
    rule = "A table needs the columns video, start, end and label, with times in seconds or h:mm:ss."
    place, cells = max(rows, key=lambda row: len(_headings(row[1]).keys() & NEEDED), default=("", []))
    if len(lacking := [column for column in NEEDED if column not in _headings(cells)]) == len(NEEDED):
        return f"{path} has no header that we know. {rule}"
    return (
        f"{path}, {place}, has no column for {joined_with_or(lacking)}, among {', '.join(cells[:12])}. {rule}"
    )


def _add_rows(path: Path, table: _Table, videos: dict[str, Labelled], problems: list[str]) -> None:
    rows = list(itertools.islice(table.rows, MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise UserError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit.")
    width, entries = len(table.header or NEEDED), []
    for place, cells in rows:
        entry = {column: cells[n] if n < len(cells) else "" for column, n in table.columns.items()}
        is_remark = next(filter(None, cells)).startswith("#") and not times.looks_like_time(entry["start"])
        if cells == table.header or is_remark:
            continue
        if cells == MISQUOTED:
            problems.append(f"{place} has a quotation mark that does not enclose a whole cell.")
        elif any(cells[width:]):
            problems.append(
                f"{place} has more than {width} cells. Name each column, and quote any separator."
            )
        elif any(entry.values()):
            entries.append((place, entry))
    mark = times.decimal_mark(
        entry.get(each, "") for _, entry in entries for each in ("start", "end", "duration")
    )
    lengths = []
    for place, entry in entries:
        try:
            video = _add_row(entry, place, mark, videos)
            if entry.get("duration"):
                span = _time(entry, "end", mark) - _time(entry, "start", mark) if entry["label"] else None
                lengths.append((place, video, _time(entry, "duration", mark), span))
        except ValueError as error:
            problems.append(f"{place}: {error}.")
    # A column `duration` is as often the action's as the video's.
    if any(span is not None and duration > span + 1 for _, _, duration, span in lengths):
        for place, video, duration, _ in lengths:
            if video.duration not in (None, duration):
                problems.append(
                    f"{place}: {video.name} has the duration {video.duration:g} in an earlier row."
                )
            video.duration = duration


def _add_row(entry: dict[str, str], place: str, mark: str | None, videos: dict[str, Labelled]) -> Labelled:
    """A row with nothing but a video says that it has no actions."""
    empty = [column for column in NEEDED if not entry[column]]
    if empty and empty != list(NEEDED[1:]):
        raise ValueError(f"it has no {joined_with_or(empty)}")
    video = videos.setdefault(entry["video"], Labelled(entry["video"], place))
    if subset := entry.get("subset"):
        if video.subset and folded(video.subset) != folded(subset):
            raise ValueError(f"{video.name} is in the subset {subset!r} here, and in {video.subset!r} above")
        video.subset = subset
    if frames := entry.get("frames"):
        if not (count := re.sub(r"[.,]0$|[ .,'](?=\d{3})", "", frames)).isdecimal():
            raise ValueError(f"{frames!r} is not a number of frames")
        video.frames = float(count)
    if not empty:
        video.actions.append(
            Action(_time(entry, "start", mark), _time(entry, "end", mark), entry["label"], place)
        )
    return video


def _time(entry: dict[str, str], column: str, mark: str | None) -> float:
    try:
        return times.seconds(entry[column], mark)
    except ValueError as error:
        raise ValueError(f"the {column}, {entry[column][:60]!r}, {error}") from None
