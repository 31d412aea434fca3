"""Parses times as people type them and spreadsheets save them, such as 12.5, 1:02:03, 1m 30s or 1h30."""

import re
from collections.abc import Iterable

_NUMBER = r"(?:\d[\d.,]*|[.,]\d+)"
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d+)?)(?:([ap])\.?m\.?)?")
"""Matches m:ss or h:mm:ss. Its groups are the hours, minutes and seconds, and the "a" or "p" of AM or PM."""
_UNITS = re.compile(
    rf"(?:({_NUMBER})h(?:ours?|rs?)?)?(?:({_NUMBER})m(?:in(?:utes?|s)?)?)?"
    rf"(?:({_NUMBER}(?:e[-+]?\d\d?)?)(?:s(?:ec(?:onds?|s)?)?)?)?"
)
"""Matches a time such as 1h2m3s or plain seconds. Its groups are the hours, minutes and seconds."""
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
"""Matches a number such as 1,250, whose mark may be a decimal mark or a thousands separator."""
MAX_LENGTH = 40
"""A text of more characters is not taken for a time."""


def _normalize(text: str) -> str:
    """Lower the case, and remove the spaces around units and the spaces or apostrophes between thousands.

    A leading apostrophe, with which a spreadsheet marks a cell as text, is removed too.
    """
    return re.sub(r"(?<!\d) | (?!\d{3}\b)(?!\d)|(?<=\d)[ ']+(?=\d{3}(?!\d))|^'", "", text.lower())


def looks_like_time(text: str) -> bool:
    text = _normalize(text).lstrip("+-")
    return 0 < len(text) <= MAX_LENGTH and bool(_CLOCK.fullmatch(text) or _UNITS.fullmatch(text))


def decimal_mark(times: Iterable[str]) -> str | None:
    """Return the decimal mark that a file's times use, or None if they show neither mark or both."""
    numbers = [number for text in times for number in re.findall(r"[\d:.,]+", _normalize(text[:MAX_LENGTH]))]
    marks = {
        found[1]
        for number in numbers
        if not _GROUPED.fullmatch(number) and (found := re.search(r"([.,])\d*$", number))
    }
    return marks.pop() if len(marks) == 1 else None


def seconds(text: str, mark: str | None) -> float:
    """Parse a time as seconds, or raise `ValueError` with the reason. `mark` is the file's decimal mark."""
    if not looks_like_time(text):
        raise ValueError("is not a time. Give seconds or h:mm:ss")
    text = _normalize(text)
    sign, text = -1 if text[0] == "-" else 1, text.lstrip("+-")
    if clock := _CLOCK.fullmatch(text):
        hours, minutes, rest = int(clock[1] or 0), int(clock[2]), float(clock[3].replace(",", "."))
        if (clock[1] and minutes > 59) or (clock[4] and not clock[1]):
            raise ValueError("is not a time. Give seconds or h:mm:ss")
        if clock[4]:  # A spreadsheet shows 0:00:05 as 12:00:05 AM.
            hours = hours % 12 + 12 * (clock[4] == "p")
        return sign * round(hours * 3600 + minutes * 60 + rest, 9)
    parts = _UNITS.fullmatch(text)
    assert parts
    counts, units = [_parse_number(part, mark) for part in parts.groups("0")], (3600, 60, 1)
    if parts[1] and not parts[2] and parts[3] and parts.end(3) == len(text):  # The 30 of 1h30 means minutes.
        if counts[2] >= 60 or counts[0] % 1:
            raise ValueError(f"may end in minutes or in seconds. Write {text}m or {text}s")
        units = (3600, 60, 60)
    return sign * sum(count * unit for count, unit in zip(counts, units, strict=True))


def _parse_number(text: str, mark: str | None) -> float:
    """Parse a number with a decimal point or comma. `mark` settles ambiguous ones such as 1,250."""
    if grouped := _GROUPED.fullmatch(text):
        if mark is None and grouped[1] == ",":
            as_decimal, as_thousands = text.replace(",", "."), text.replace(",", "")
            raise ValueError(f"may mean {as_decimal} or {as_thousands}. Write one of those")
        return float(text.replace(grouped[1], "." if grouped[1] == (mark or ".") else ""))
    # A number such as 1,250.5 has both marks, and the last is the decimal mark.
    if both := re.fullmatch(r"(\d{1,3}([.,])\d{3})(?!\2)[.,](\d+)", text):
        return float(f"{both[1].replace(both[2], '')}.{both[3]}")
    if text.count(",") + text.count(".") > 1:
        raise ValueError("is not a time. Give seconds or h:mm:ss")
    return float(text.replace(",", "."))
