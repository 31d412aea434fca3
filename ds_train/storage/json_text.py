"""Parses JSON that a user or another program wrote, and refuses duplicate keys and very deep nesting.

Python's own parser silently keeps the last of two equal keys, and overflows the stack on deep nesting.
"""

import json
from collections import Counter
from collections.abc import Callable
from typing import Any

MAX_DEPTH = 64
"""The limit on nesting. No real file comes near it, and recursive code is safe below it."""
TOO_DEEP = f"its lists and dicts are nested more than {MAX_DEPTH} levels deep"


class _ObjectWithDuplicate(dict[str, Any]):
    """A JSON object in which the key `repeated` occurs more than once."""

    repeated: str


def parse_json(text: str | bytes, loads: Callable[..., Any] = json.loads) -> Any:
    """Parse a text, or raise `ValueError` with a clause that says what is wrong, and where.

    `loads` may be the parser of a dialect, such as `hjson.loads`.
    """
    try:
        value = loads(text, object_pairs_hook=_build_object)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    _check(value, ())
    return value


def parse_json_object(text: str | bytes) -> dict[str, Any]:
    """Parse a text as `parse_json` does, and raise `ValueError` unless it holds an object."""
    if not isinstance(value := parse_json(text), dict):
        raise ValueError("it holds no object in curly braces")
    return value


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build the dict for a JSON object, and mark it if a key occurs twice."""
    if len(entries := dict(pairs)) == len(pairs):
        return entries
    # The parser does not say where this object is, so `_check` reports it.
    marked = _ObjectWithDuplicate(entries)
    marked.repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
    return marked


def _check(value: Any, keys: tuple[str | int, ...]) -> None:
    """Raise `ValueError` for a duplicate key or too deep nesting. `keys` leads from the top to `value`."""
    if not isinstance(value, (dict, list)):
        return
    if len(keys) >= MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if isinstance(value, _ObjectWithDuplicate):
        where = f"in {'.'.join(map(str, keys))}" if keys else "at its top level"
        raise ValueError(f"it has the key {value.repeated!r} twice {where}. Join the two entries")
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, (dict, list)):
            _check(item, (*keys, key))
