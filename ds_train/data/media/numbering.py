"""Puts numbered pictures in order by their names, and finds the gaps between them."""

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ds_train.errors import Unreadable, first_few

UNEVEN = 1.5
"""A step that is this many times another is not explained by rounding or jitter."""

Words = tuple[str, ...]
"""What stands before, between and after the numbers of a name."""


def sequences(pictures: Iterable[str]) -> list[list[str]]:
    """Group the names that differ only in their numbers, each group sorted as text. One alone is none."""
    found: dict[Words, list[str]] = defaultdict(list)
    for name in pictures:
        found[_split(name)[0]].append(name)
    return [sorted(found[words]) for words in sorted(found) if len(words) > 1 and len(found[words]) > 1]


def in_order(folder: Path, sequence: list[str]) -> tuple[list[str], list[str]]:
    """Return a sequence with 2.png before 10.png, and a warning if its numbering has gaps."""
    words = _split(sequence[0])[0]
    digits = list(zip(*(_split(name)[1] for name in sequence), strict=True))
    widths = [_decimal_places(folder, sequence, words, digits, column) for column in range(len(digits))]
    columns = [
        [int(text.ljust(width, "0")) for text in texts] for texts, width in zip(digits, widths, strict=True)
    ]
    rows = sorted(zip(zip(*columns, strict=True), sequence, strict=True))
    numbers, names = [row[0] for row in rows], [row[1] for row in rows]
    for (number, earlier), (following, later) in itertools.pairwise(rows):
        if number == following:
            raise Unreadable(folder, f"holds one frame twice, as {earlier} and {later}. Remove one")
    if _counts_twice(words, numbers, widths):
        raise Unreadable(
            folder, f"holds more than one sequence ({names[0]} to {names[-1]}). Give each its own folder"
        )
    gaps = _gaps(names, numbers, widths)
    return names, [f"has gaps in its numbering, which clips jump over: {first_few(gaps)}"] if gaps else []


def _split(name: str) -> tuple[Words, list[str]]:
    parts = re.split(r"([0-9]+)", name.rpartition(".")[0].lower())
    return tuple(parts[::2]), parts[1::2]


def _decimal_places(
    folder: Path, names: list[str], words: Words, digits: list[tuple[str, ...]], column: int
) -> int:
    """Return the longest length of a column that is a fraction, as in 1.25, or 0 for a count: cam1.25."""
    if not column or words[column] != "." or (words[column + 1] == "." and digits[column + 1 :]):
        return 0
    texts, wholes = digits[column], [int(text) for text in digits[column - 1]]
    width, before = max(map(len, texts)), words[column - 1]
    times = [
        whole * 10**width + int(text.ljust(width, "0")) for whole, text in zip(wholes, texts, strict=True)
    ]
    counts = [whole * 10**width + int(text) for whole, text in zip(wholes, texts, strict=True)]
    one_whole, is_label = len(set(wholes)) == 1, bool(re.search("[a-z]{2}$", before))
    if all(len(text) == width for text in texts):  # Both readings give the same order.
        counts_frames = is_label and 1 in _differences(times) and not _is_even(times)
        return 0 if one_whole or counts_frames else width
    if any(len(text) > 1 and text.endswith("0") for text in texts):  # Nobody writes 1.10 beside 1.9 for 1.1.
        return 0
    if any(len(text) > 1 and text.startswith("0") for text in texts):
        return width
    if (even_times := _is_even(times)) != (one_whole and _is_even(counts)):
        return width if even_times else 0
    if is_label and (one_whole or len(set(texts)) <= 0.75 * len(texts)):
        return 0
    if (not before or not one_whole) and before != ".":
        return width
    by_time, by_count = (sorted(zip(keys, names, strict=True)) for keys in (times, counts))
    for (_, one), (_, other) in zip(by_time, by_count, strict=True):
        if one != other:
            raise Unreadable(
                folder,
                f"has an ambiguous order: {one} comes before {other} if the digits after the point are a "
                "fraction, and after it if they count frames. Pad them with zeros to one length",
            )
    return 0


def _differences(values: Sequence[int]) -> list[int]:
    return [later - earlier for earlier, later in itertools.pairwise(sorted(values))]


def _is_even(values: Sequence[int]) -> bool:
    steps = _differences(values)
    return max(steps) <= UNEVEN * min(steps)


def _counts_twice(words: Words, numbers: list[tuple[int, ...]], widths: list[int]) -> bool:
    """Tell whether one number counts videos or cameras, and another frames. A time's parts are one count."""
    for cut, word in enumerate(words[1:-1], 1):
        is_time = word == "." and (widths[cut] or not words[0])
        if re.search("[a-z]{2}", word) or (len(words) == 3 and not is_time):
            before, after = {number[:cut] for number in numbers}, {number[cut:] for number in numbers}
            if max(len(before), len(after)) < len(numbers) and len(after) <= 0.75 * len(numbers):
                return True
    return False


def _gaps(names: list[str], numbers: list[tuple[int, ...]], widths: list[int]) -> list[str]:
    """Describe each step that is longer than the usual one. Where a slower number moves, none is known."""
    moving = {column: steps for column in range(len(widths)) if (steps := _steps(numbers, column, widths))}
    column, steps = max(moving.items())
    usual, gaps = statistics.median_low(steps.values()), []
    for place, step in steps.items():
        if step > UNEVEN * usual:
            first, last = numbers[place][column] + usual, numbers[place + 1][column] - usual
            lacking = "" if widths[column] else f"{first} to {last} " if first < last else f"{first} "
            gaps.append(f"{lacking}between {names[place]} and {names[place + 1]}")
    return gaps


def _steps(numbers: list[tuple[int, ...]], column: int, widths: list[int]) -> dict[int, int]:
    """Return how far a column moves after each picture, where those before it stay as they are."""
    first, steps = column - bool(widths[column]), {}
    for place, (number, following) in enumerate(itertools.pairwise(numbers)):
        carry = (following[first] - number[first]) * 10 ** widths[column] if widths[column] else 0
        if number[:first] == following[:first] and (step := carry + following[column] - number[column]):
            steps[place] = step
    return steps
