"""Sorts numbered pictures into the order of their frames, and finds gaps in the numbering.

A name is split into its numbers and the words around them: "cam2_015.png" has the words ("cam", "_", "") and
the numbers 2 and 15. Names with the same words form a sequence. A column is the first, second, ... number of
all its names.

Digits after a point may be the fraction of a time (1.25 before 1.5) or a count of frames (cam1.5 before
cam1.25). A column's width is its number of decimal places if it is a fraction, and 0 otherwise.
"""

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ds_train.errors import Unreadable, first_few

MAX_STEP_RATIO = 1.5
"""A step that is more than this many times another cannot be explained by rounding or jitter."""

Words = tuple[str, ...]
"""The text before, between and after the numbers of a name."""


def sequences(pictures: Iterable[str]) -> list[list[str]]:
    """Group the names that differ only in their numbers, and sort each group as text.

    A name that has no number, or that no other resembles, is left out.
    """
    groups: dict[Words, list[str]] = defaultdict(list)
    for name in pictures:
        groups[_split(name)[0]].append(name)
    return [sorted(groups[words]) for words in sorted(groups) if len(words) > 1 and len(groups[words]) > 1]


def in_order(folder: Path, sequence: list[str]) -> tuple[list[str], list[str]]:
    """Return a sequence's names in numerical order, and a warning if the numbering has gaps.

    Raise `Unreadable` if a frame occurs twice, the order is ambiguous, or the names mix several videos.
    """
    words = _split(sequence[0])[0]
    # `digits` and `columns` have an item for each column. `rows` has (numbers, name) for each picture.
    digits = list(zip(*(_split(name)[1] for name in sequence), strict=True))
    widths = [_decimal_places(folder, sequence, words, digits, column) for column in range(len(digits))]
    columns = [[int(text.ljust(width, "0")) for text in digits[index]] for index, width in enumerate(widths)]
    rows = sorted(zip(zip(*columns, strict=True), sequence, strict=True))
    numbers, names = [number for number, _ in rows], [name for _, name in rows]
    for (number, earlier), (following, later) in itertools.pairwise(rows):
        if number == following:
            raise Unreadable(folder, f"holds one frame twice, as {earlier} and {later}. Remove one")
    if _mixes_sequences(words, numbers, widths):
        raise Unreadable(
            folder, f"holds more than one sequence ({names[0]} to {names[-1]}). Give each its own folder"
        )
    gaps = _gaps(names, numbers, widths)
    return names, [f"has gaps in its numbering, which clips jump over: {first_few(gaps)}"] if gaps else []


def _split(name: str) -> tuple[Words, list[str]]:
    """Split a name, without its ending and in lower case, into its words and its runs of digits."""
    parts = re.split(r"([0-9]+)", name.rpartition(".")[0].lower())
    return tuple(parts[::2]), parts[1::2]


def _decimal_places(
    folder: Path, names: list[str], words: Words, digits: list[tuple[str, ...]], column: int
) -> int:
    """Return a column's width: its most digits if it is a fraction (1.25), or 0 for a count (cam1.25)."""
    # A fraction follows a number and a point, and is not in the middle of something like 2024.1.15.
    if not column or words[column] != "." or (words[column + 1] == "." and digits[column + 1 :]):
        return 0
    texts, wholes = digits[column], [int(text) for text in digits[column - 1]]
    width, prefix = max(map(len, texts)), words[column - 1]
    pairs = list(zip(wholes, texts, strict=True))
    # These are the two readings as integers. With a width of 2, "1.5" is 150 as a time and 105 as a count.
    times = [whole * 10**width + int(text.ljust(width, "0")) for whole, text in pairs]
    counts = [whole * 10**width + int(text) for whole, text in pairs]
    # A label is a word of at least two letters, such as "cam".
    same_whole, follows_label = len(set(wholes)) == 1, bool(re.search("[a-z]{2}$", prefix))
    if all(len(text) == width for text in texts):  # Both readings give the same order.
        counts_frames = follows_label and 1 in _differences(times) and not _evenly_spaced(times)
        return 0 if same_whole or counts_frames else width
    # A trailing zero means a count, since a fraction would be written 1.1 and not 1.10.
    if any(len(text) > 1 and text.endswith("0") for text in texts):
        return 0
    if any(len(text) > 1 and text.startswith("0") for text in texts):  # A padded count would have one length.
        return width
    # If only one reading spaces the frames evenly, that reading wins.
    if (even_times := _evenly_spaced(times)) != (same_whole and _evenly_spaced(counts)):
        return width if even_times else 0
    # After a word such as "cam", the digits are a count if the first number is fixed or they often repeat.
    if follows_label and (same_whole or len(set(texts)) <= 0.75 * len(texts)):
        return 0
    if (not prefix or not same_whole) and prefix != ".":
        return width
    # Nothing decides between the readings, which matters only if they give different orders.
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


def _evenly_spaced(values: Sequence[int]) -> bool:
    """Tell whether these values are about evenly spaced, once they are sorted."""
    steps = _differences(values)
    return max(steps) <= MAX_STEP_RATIO * min(steps)


def _mixes_sequences(words: Words, numbers: list[tuple[int, ...]], widths: list[int]) -> bool:
    """Tell whether one number counts videos or cameras and another counts frames, as in cam2_015.

    The sign is that the numbers on both sides of a word repeat. The parts of a time are taken as one number.
    """
    for split, word in enumerate(words[1:-1], 1):
        is_time = word == "." and (widths[split] or not words[0])
        if re.search("[a-z]{2}", word) or (len(words) == 3 and not is_time):
            before, after = {number[:split] for number in numbers}, {number[split:] for number in numbers}
            if max(len(before), len(after)) < len(numbers) and len(after) <= 0.75 * len(numbers):
                return True
    return False


def _gaps(names: list[str], numbers: list[tuple[int, ...]], widths: list[int]) -> list[str]:
    """Describe each step that is much longer than the median step, in the last column that changes.

    A step in which an earlier column changes too, as from 00-59 to 01-00, has no known length and is not a
    gap.
    """
    changing = {column: steps for column in range(len(widths)) if (steps := _steps(numbers, column, widths))}
    column, steps = max(changing.items())
    median, gaps = statistics.median_low(steps.values()), []
    for index, step in steps.items():
        if step > MAX_STEP_RATIO * median:
            first, last = numbers[index][column] + median, numbers[index + 1][column] - median
            missing = f"{first} to {last} " if first < last else f"{first} "
            prefix = "" if widths[column] else missing
            gaps.append(f"{prefix}between {names[index]} and {names[index + 1]}")
    return gaps


def _steps(numbers: list[tuple[int, ...]], column: int, widths: list[int]) -> dict[int, int]:
    """Return how much a column grows from each picture to the next, by the first picture's index.

    Pairs in which it stays the same, or an earlier column changes, are left out. A fraction is taken together
    with the whole number before it.
    """
    first, steps = column - 1 if widths[column] else column, {}
    for index, (number, following) in enumerate(itertools.pairwise(numbers)):
        carry = (following[first] - number[first]) * 10 ** widths[column] if widths[column] else 0
        if number[:first] == following[:first] and (step := carry + following[column] - number[column]):
            steps[index] = step
    return steps
