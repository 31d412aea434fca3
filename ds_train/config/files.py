"""Finds and reads mmengine config files, and the modules that they name."""

import ast
import difflib
import importlib
import sys
import traceback
from collections.abc import Collection
from pathlib import Path
from typing import Any
from unittest import mock

import mmengine.config
import yaml
from mmengine.fileio.handlers import yaml_handler

from ds_train.errors import UserError, suggest

BUILT_IN = (Path(__file__).parents[1] / "configs").resolve()
MAX_BYTES = 2**20


def find_config(name: str) -> Path:
    """A config file, or a built-in one such as `video_vae/tiny`."""
    for path in (Path(name).expanduser(), BUILT_IN / name, BUILT_IN / f"{name}.py"):
        if path.is_file():
            return path
    built_in = [f"{path.parent.name}/{path.stem}" for path in BUILT_IN.glob("[!_]*/*.py")]
    raise UserError(f"{name}: no such config file, and no built-in of that name. {suggest(name, built_in)}")


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path.name} is larger than 1 MiB, the limit for a config file.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path.name} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    if not text.strip():
        raise UserError(f"{path.name} is empty.")
    return text


def read_config(path: Path, keys: Collection[str]) -> dict[str, Any]:
    """The file merged over its `_base_` files, without a Python config's helper variables."""
    copy_with_variables = mmengine.config.Config._substitute_predefined_vars
    python_sources = []

    def copy(source: str, temporary: str) -> None:
        # mmengine parses a temporary copy of each file. It would trip over a byte-order mark there.
        text = read_text(Path(source))
        copy_with_variables(source, temporary)
        Path(temporary).write_text(read_text(Path(temporary)), encoding="utf-8")
        if source.endswith(".py"):
            ast.parse(text, source)  # A syntax error then names the real file.
            python_sources.append(text)

    try:
        with (
            mock.patch.object(mmengine.config.Config, "_substitute_predefined_vars", copy),
            mock.patch.object(yaml_handler, "Loader", yaml.SafeLoader),  # Its own would let YAML run code.
        ):
            config = mmengine.config.Config.fromfile(path, import_custom_modules=False, lazy_import=False)
    except UserError:
        raise
    except RecursionError:
        raise UserError("its _base_ files include each other in a circle.") from None
    except Exception as error:
        raise UserError(f"cannot be read. {_describe(error, path)}") from None

    used = {
        node.id if isinstance(node, ast.Name) else node.attr
        for source in python_sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)
    }
    helpers = {name for name in used if not difflib.get_close_matches(name, keys, cutoff=0.9)}
    values = _without_merge_marks(config.to_dict())
    return {name: values[name] for name in values if name not in helpers and not str(name).startswith("_")}


def _without_merge_marks(value: Any) -> Any:
    """mmengine leaves `_delete_` in place where a base had nothing to delete."""
    if isinstance(value, dict):
        return {name: _without_merge_marks(item) for name, item in value.items() if name != "_delete_"}
    return value


def _describe(error: Exception, path: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).resolve() == path.resolve()]
    return f"{f'Line {lines[-1]}: ' if lines else ''}{type(error).__name__}: {error}"


def import_custom(modules: list[str], beside: Path) -> None:
    """Import modules by name, also from the config's folder and the current one."""
    sys.path += [str(folder) for folder in (beside.absolute(), Path.cwd()) if str(folder) not in sys.path]
    for module in modules:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UserError(
                f"custom_imports: cannot import {module!r} ({error}). Give a module name, without .py, "
                "and keep the file beside the config, in the current folder or on PYTHONPATH."
            ) from None
