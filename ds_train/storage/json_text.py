"""Parses JSON that a user or another program wrote.

Python's own parser keeps the last of two equal keys, and overflows the stack on deep nesting.
"""

import json
from collections import Counter
from collections.abc import Callable
from typing import Any

MAX_DEPTH = 64
"""No real file comes near it, and code that walks a value recursively is safe below it."""
TOO_DEEP = f"its lists and dicts are nested more than {MAX_DEPTH} levels deep"


class _Repeating(dict[str, Any]):
    """An object in which the key `repeated` occurs more than once."""

    repeated: str


def parse_json(text: str | bytes, loads: Callable[..., Any] = json.loads) -> Any:
    """Return the value, or raise `ValueError` with a clause that says what is wrong, and where.

    `loads` may be the parser of a dialect, such as `hjson.loads`.
    """
    try:
        value = loads(text, object_pairs_hook=_object)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    _check(value, ())
    return value


def parse_json_object(text: str | bytes) -> dict[str, Any]:
    """Do as `parse_json` does, for a text that must hold an object."""
    if not isinstance(value := parse_json(text), dict):
        raise ValueError("it holds no object in curly braces")
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) == len(pairs):
        return entries
    marked = _Repeating(entries)  # The parser does not tell its place, so `_check` finds that.
    marked.repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
    return marked


def _check(value: Any, place: tuple[str | int, ...]) -> None:
    if not isinstance(value, (dict, list)):
        return
    if len(place) >= MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if isinstance(value, _Repeating):
        where = f"in {'.'.join(map(str, place))}" if place else "at its top level"
        raise ValueError(f"it has the key {value.repeated!r} twice {where}. Join the two entries")
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, (dict, list)):
            _check(item, (*place, key))
