"""Parses a YAML config, in which an unquoted value means what the same text means in `--cfg-options`.

PyYAML follows YAML 1.1, which reads `4:00` as 240, `010` as 8, `no` as false and `1e-4` as text. Here such
values stay `RawText` text, which validation converts once it knows the type of the field.
"""

from collections.abc import Iterator
from typing import Any

import yaml

from ds_train.config.overrides import RawText
from ds_train.errors import UserError
from ds_train.storage.json_text import MAX_DEPTH, TOO_DEEP

MAX_VALUES = 2**19
"""A file of 1 MiB cannot hold more values than this, unless it multiplies them through nested aliases."""

_UNQUOTED = "!unquoted"
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


class Number:
    """A number that remembers its spelling, since its field may want text, as a folder named 2024 does.

    It must act as a number until all files are merged, because a Python config may calculate with the values
    of its `_base_`.
    """

    spelling: RawText


class _Integer(Number, int):
    pass


class _Float(Number, float):
    pass


class _Loader(yaml.SafeLoader):
    """A safe YAML loader that does not guess the type of unquoted values."""

    def resolve(self, kind: type, value: str, implicit: Any) -> str:
        """Tag a plain scalar `_UNQUOTED`, unless it is null, true, false, infinity, NaN or the merge key."""
        tag = super().resolve(kind, value, implicit)
        is_unquoted = kind is yaml.ScalarNode and implicit[0]
        is_keyword = is_unquoted and value.lower().lstrip("+-") in ("true", "false", ".inf", ".nan")
        return _UNQUOTED if is_unquoted and not is_keyword and tag not in (_NULL, _MERGE) else tag

    def construct_unquoted(self, node: yaml.ScalarNode) -> Any:
        text = RawText(node.value)
        try:
            guess = text.guess()
        except UserError as error:
            raise ValueError(f"on line {_line(node)}, {str(error).rstrip('.')}") from None
        if type(guess) not in (int, float):
            return text
        number = _Integer(guess) if isinstance(guess, int) else _Float(guess)
        number.spelling = text
        return number

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return {_as_key(key): value for key, value in super().construct_mapping(node, deep).items()}


_Loader.add_constructor(_UNQUOTED, _Loader.construct_unquoted)


def parse_yaml(text: str) -> Any:
    """Return the value, or raise `ValueError` with a clause that says what is wrong, and where."""
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        for count, (node, key_path) in enumerate(_walk(root, ())):
            if count > MAX_VALUES:
                raise ValueError(f"its aliases expand to more than {MAX_VALUES:,} values")
            if isinstance(node, yaml.MappingNode):
                _check_keys(node, key_path)
        return loader.construct_document(root)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except yaml.MarkedYAMLError as error:
        mark, cause = error.problem_mark, ", ".join(filter(None, [error.context, error.problem]))
        raise ValueError(f"on line {mark.line + 1}, column {mark.column + 1}: {cause}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None


def _walk(node: yaml.Node, key_path: tuple[str, ...]) -> Iterator[tuple[yaml.Node, tuple[str, ...]]]:
    """Yield every node with the keys that lead to it. A node is yielded again for each alias of it."""
    if len(key_path) > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    yield node, key_path
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"the key on line {_line(key)} is a list or a dict. Give it a name")
            yield from _walk(value, (*key_path, key.value))
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield from _walk(item, (*key_path, str(index)))


def _check_keys(node: yaml.MappingNode, key_path: tuple[str, ...]) -> None:
    """Raise `ValueError` for a repeated key. Overriding a key that `<<` merged in is allowed."""
    lines: dict[str, int] = {}
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
            if key.value in lines:
                raise ValueError(
                    f"it has the key {'.'.join((*key_path, key.value))!r} twice, on lines {lines[key.value]} "
                    f"and {_line(key)}. Join the two entries"
                )
            lines[key.value] = _line(key)


def _as_key(key: Any) -> Any:
    """Return a mapping's key as a plain number or string."""
    if isinstance(key, Number):
        return key.spelling.guess()
    return str(key) if isinstance(key, RawText) else key


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1
