"""An export: one network's weights as safetensors, and the config that builds it."""

import json
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ds_train.checkpoint.manifest import check_version
from ds_train.checkpoint.write import commit, write_synced
from ds_train.errors import RunError, UserError
from ds_train.formats import ExportLayout
from ds_train.storage.fingerprints import InitialWeights
from ds_train.storage.tensor_files import Layout, blocks, file_order, header
from ds_train.weights.stored import UNNAMED, StoredModel, Weights

FORMAT = "ds-train export"
VERSION = 1
CONFIG = "config.json"
BESIDE_FOREIGN = "ds_train.json"
"""Where ours goes if config.json is another library's."""


def check_is_free(folder: Path) -> None:
    """Raise `UserError` unless an export can go there without replacing anything."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Remove it, or name a new one.")


def write_export(
    folder: Path,
    weights: Weights,
    about: dict[str, Any],
    dtype: torch.dtype,
    max_file_bytes: int,
    foreign: ExportLayout | None = None,
) -> None:
    """One tensor is in memory at a time, and the folder appears only when it is whole."""
    folder = folder.resolve()
    check_is_free(folder)
    layouts = {
        name: Layout(each.layout.shape, dtype) if each.layout.dtype.is_floating_point else each.layout
        for name, each in weights.items()
    }
    parts = _split(layouts, max_file_bytes)
    stem = foreign.weights_stem if foreign else "model"
    names = [f"{stem}-{number + 1:05d}-of-{len(parts):05d}.safetensors" for number in range(len(parts))]
    files = dict(zip(names if len(parts) > 1 else [f"{stem}.safetensors"], parts, strict=True))
    ours = {"format": FORMAT, "version": VERSION, **about}
    documents: dict[str, Any] = {CONFIG: foreign.config, BESIDE_FOREIGN: ours} if foreign else {CONFIG: ours}
    if len(files) > 1:  # The index is that of Hugging Face's libraries.
        documents[f"{stem}.safetensors.index.json"] = {
            "metadata": {"total_size": sum(layout.bytes for layout in layouts.values())},
            "weight_map": {name: file for file, part in files.items() for name in part},
        }
    staging = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}")
    try:
        staging.mkdir(parents=True)
        for file, part in files.items():
            write_synced(staging / file, _content(weights, part))
        for file, document in documents.items():
            write_synced(staging / file, [json.dumps(document, indent=2).encode(), b"\n"])
        commit(staging, folder)
    except OSError as error:
        raise RunError(f"{folder} cannot be written: {error.strerror}.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _split(layouts: dict[str, Layout], limit: int) -> list[dict[str, Layout]]:
    parts: list[dict[str, Layout]] = [{}]
    size = 0
    for name, layout in layouts.items():
        if parts[-1] and size + layout.bytes > limit:
            parts.append({})
            size = 0
        parts[-1][name] = layout
        size += layout.bytes
    return parts


def _content(weights: Weights, layouts: dict[str, Layout]) -> Iterator[bytes | memoryview]:
    yield header(layouts, {"format": "pt"})
    for name in file_order(layouts):
        tensor = weights[name].read()
        cast = tensor.to(layouts[name].dtype)
        if cast.dtype == torch.float16 and (cast.isinf() & tensor.isfinite()).any():
            raise UserError(f"{name} has values beyond the range of fp16. Use --dtype bf16 or fp32.")
        yield from blocks(cast)


def read_export(folder: Path, config: dict[str, Any], weights: Weights) -> StoredModel:
    check_version(folder, config.get("version"), VERSION)
    known = {key: config[key] for key in ("task", "custom_imports", "seed") if config.get(key)}
    return StoredModel(
        folder,
        {config.get("net") or UNNAMED: weights},
        config=known,
        step=config.get("step"),
        is_ours="task" in known,
        predict_options=config.get("clips") or {},
        origin=InitialWeights(helpers=config["helpers"]) if config.get("helpers") else None,
    )
