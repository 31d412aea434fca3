"""Reads the weights of a checkpoint that DeepSpeed's own `save_checkpoint` wrote, at any ZeRO stage."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_train.errors import UserError
from ds_train.storage.tensor_files import Layout
from ds_train.storage.torch_files import load_torch_file
from ds_train.weights.stored import StoredTensor, Weights, stored


def find_native(folder: Path) -> Path | None:
    """The folder of one DeepSpeed checkpoint: this one, or the one that its `latest` file names."""
    if (latest := folder / "latest").is_file():
        folder = folder / latest.read_text(encoding="utf-8").strip()
        if not folder.is_dir():
            raise UserError(f"{latest} names {folder}, which does not exist. Give a checkpoint's own folder.")
    return folder if any(folder.glob("*_model_states.pt")) else None


def read_native(folder: Path) -> Weights:
    if any(folder.glob("*mp_rank_01_*")) or any(folder.glob("*layer_*model_states.pt")):
        raise UserError(f"{folder} is split by tensor, pipeline or expert parallelism. Only ZeRO is read.")
    models = [load_torch_file(path) for path in _by_rank(folder, "*mp_rank_00_model_states.pt")]
    try:
        weights = stored(
            {name: each for name, each in models[0]["module"].items() if isinstance(each, Tensor)}
        )
        if not models[0].get("param_shapes"):  # Stage 0.
            return weights
        paths = _by_rank(folder, "*zero_pp_rank_*_optim_states.pt")
        optimizers = [load_torch_file(path)["optimizer_state_dict"] for path in paths]
        weights |= _from_masters(folder, models, optimizers)
        return weights | {alias: weights[name] for alias, name in models[0].get("shared_params", {}).items()}
    except (AttributeError, LookupError, TypeError) as error:
        raise UserError(f"{folder} is not laid out as DeepSpeed's checkpoints are ({error!r}).") from None


def _by_rank(folder: Path, pattern: str) -> list[Path]:
    return sorted(
        folder.glob(pattern), key=lambda path: [int(each) for each in re.findall(r"rank_(\d+)", path.name)]
    )


def _from_masters(folder: Path, models: list[Any], optimizers: list[Any]) -> Weights:
    """The module's own weights may be half precision or, at stage 3, empty."""
    count = optimizers[0]["partition_count"] if optimizers else models[0]["dp_world_size"]
    ranks = max(count) if isinstance(count, list) else count
    if len(optimizers) != ranks:
        raise UserError(
            f"{folder} has the optimizer files of {len(optimizers)} ranks, and {ranks} wrote it. Copy the "
            "files of all nodes into this folder."
        )
    # The stage is an enum, which comes back inert. The keys tell it too.
    if "fp32_flat_groups" not in optimizers[0]:
        return _stage_2(models[0]["param_shapes"], optimizers)
    if len(models) != ranks:
        raise UserError(f"{folder} has the model files of {len(models)} ranks, and {ranks} wrote it.")
    return _stage_3(models, optimizers)


def _stage_2(groups: list[dict[str, Sequence[int]]], optimizers: list[Any]) -> Weights:
    """Each group lies end to end over the ranks' parts."""
    weights = {}
    paddings = optimizers[0].get("param_alignment_paddings")
    for index, shapes in enumerate(groups):
        parts = [each["single_partition_of_fp32_groups"][index] for each in optimizers]
        offset = 0
        for position, (name, shape) in enumerate(shapes.items()):
            weights[name] = _joined(_window(parts, offset, math.prod(shape)), shape)
            offset += math.prod(shape) + (paddings[index][position] if paddings else 0)
    return weights


def _stage_3(models: list[Any], optimizers: list[Any]) -> Weights:
    """Each rank has an equal part of every parameter, and its parts lie end to end over its groups."""
    weights, offset = {}, 0
    for shapes in models[0]["param_shapes"]:
        for name, shape in shapes.items():
            size = math.ceil(math.prod(shape) / len(optimizers))
            parts = [part for each in optimizers for part in _window(each["fp32_flat_groups"], offset, size)]
            weights[name] = _joined(parts, shape)
            offset += size
    for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
        weights[name] = _joined([each["frozen_param_fragments"][name].flatten() for each in models], shape)
    if lost := [
        name for name, each in models[0]["module"].items() if _is_placeholder(name, each, weights, models[0])
    ]:
        raise UserError(f"The checkpoint was saved without its frozen parameters, such as {lost[0]}.")
    return weights


def _is_placeholder(name: str, value: Any, weights: Weights, model: dict[str, Any]) -> bool:
    known = name in weights or name in model["buffer_names"] or name in model.get("shared_params", {})
    return isinstance(value, Tensor) and value.shape == (0,) and not known


def _window(flats: list[Tensor], start: int, count: int) -> list[Tensor]:
    """Views of `count` elements from `start` on, as if the tensors were concatenated."""
    views = []
    for flat in flats:
        views.append(flat.detach()[max(0, start) : max(0, start + count)])
        start -= len(flat)
    return views


def _joined(parts: list[Tensor], shape: Sequence[int]) -> StoredTensor:
    if sum(map(len, parts)) < math.prod(shape):
        raise LookupError("a parameter lies beyond the end of the saved masters")
    return StoredTensor(Layout(tuple(shape), parts[0].dtype), partial(_concatenate, parts, tuple(shape)))


def _concatenate(parts: list[Tensor], shape: tuple[int, ...]) -> Tensor:
    return torch.cat(parts)[: math.prod(shape)].view(shape)
