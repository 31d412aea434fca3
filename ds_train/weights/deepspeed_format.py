"""Reads the weights of a checkpoint that DeepSpeed's own `save_checkpoint` wrote, at any ZeRO stage.

At stages 1 to 3 the parameters are taken from the fp32 master weights, which the optimizer's files hold as
flat tensors, partitioned over the ranks. The module's own copy may be in half precision or, at stage 3,
empty.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_train.errors import UserError
from ds_train.storage.tensor_files import Layout
from ds_train.storage.torch_files import load_torch_file
from ds_train.weights.stored import StoredTensor, Weights, stored


def find_deepspeed_checkpoint(folder: Path) -> Path | None:
    """Return `folder`, or the one that its `latest` file names, if that is a DeepSpeed checkpoint."""
    if (latest := folder / "latest").is_file():
        folder = folder / latest.read_text(encoding="utf-8").strip()
        if not folder.is_dir():
            raise UserError(f"{latest} names {folder}, which does not exist. Give a checkpoint's own folder.")
    return folder if any(folder.glob("*_model_states.pt")) else None


def read_deepspeed_checkpoint(folder: Path) -> Weights:
    """Return the model's weights from a folder that has the files of all ranks."""
    # "mp_rank" numbers the parts of a model that is split by model parallelism.
    if any(folder.glob("*mp_rank_01_*")) or any(folder.glob("*layer_*model_states.pt")):
        raise UserError(f"{folder} is split by tensor, pipeline or expert parallelism. Only ZeRO is read.")
    models = [load_torch_file(path) for path in _files_by_rank(folder, "*mp_rank_00_model_states.pt")]
    try:
        state = models[0]["module"]
        weights = stored({name: value for name, value in state.items() if isinstance(value, Tensor)})
        if not models[0].get("param_shapes"):  # Stage 0 has no partitioned master weights.
            return weights
        paths = _files_by_rank(folder, "*zero_pp_rank_*_optim_states.pt")
        optimizers = [load_torch_file(path)["optimizer_state_dict"] for path in paths]
        weights |= _master_weights(folder, models, optimizers)
        return weights | {alias: weights[name] for alias, name in models[0].get("shared_params", {}).items()}
    except (AttributeError, LookupError, TypeError) as error:
        raise UserError(f"{folder} is not laid out as DeepSpeed's checkpoints are ({error!r}).") from None


def _files_by_rank(folder: Path, pattern: str) -> list[Path]:
    """List the matching files by the rank numbers in their names, so that rank 10 follows rank 9."""
    return sorted(
        folder.glob(pattern), key=lambda path: [int(rank) for rank in re.findall(r"rank_(\d+)", path.name)]
    )


def _master_weights(folder: Path, models: list[Any], optimizers: list[Any]) -> Weights:
    """Return the fp32 master weights, given the content of each rank's model and optimizer file."""
    count = optimizers[0]["partition_count"] if optimizers else models[0]["dp_world_size"]
    ranks = max(count) if isinstance(count, list) else count
    if len(optimizers) != ranks:
        raise UserError(
            f"{folder} has the optimizer files of {len(optimizers)} ranks, and {ranks} wrote it. Copy the "
            "files of all nodes into this folder."
        )
    # The file stores the stage as an enum, which safe loading does not restore. Only stage 3 has this key.
    if "fp32_flat_groups" not in optimizers[0]:
        return _stage_1_or_2_weights(models[0]["param_shapes"], optimizers)
    if len(models) != ranks:
        raise UserError(f"{folder} has the model files of {len(models)} ranks, and {ranks} wrote it.")
    return _stage_3_weights(models, optimizers)


def _stage_1_or_2_weights(groups: list[dict[str, Sequence[int]]], optimizers: list[Any]) -> Weights:
    """Cut the parameters out of each group, which is one flat tensor that is split over the ranks."""
    weights = {}
    paddings = optimizers[0].get("param_alignment_paddings")
    for index, shapes in enumerate(groups):
        partitions = [optimizer["single_partition_of_fp32_groups"][index] for optimizer in optimizers]
        offset = 0
        for position, (name, shape) in enumerate(shapes.items()):
            weights[name] = _lazily_joined(_slice_across(partitions, offset, math.prod(shape)), shape)
            offset += math.prod(shape) + (paddings[index][position] if paddings else 0)
    return weights


def _stage_3_weights(models: list[Any], optimizers: list[Any]) -> Weights:
    """Join each parameter from its equal shards. A rank stores its shards one after another in its groups."""
    model, weights, offset = models[0], {}, 0
    flat_groups = [optimizer["fp32_flat_groups"] for optimizer in optimizers]
    for shapes in model["param_shapes"]:
        for name, shape in shapes.items():
            shard_size = math.ceil(math.prod(shape) / len(optimizers))
            parts = [part for groups in flat_groups for part in _slice_across(groups, offset, shard_size)]
            weights[name] = _lazily_joined(parts, shape)
            offset += shard_size
    for name, shape in (model.get("frozen_param_shapes") or {}).items():
        parts = [rank_model["frozen_param_fragments"][name].flatten() for rank_model in models]
        weights[name] = _lazily_joined(parts, shape)
    for name, value in model["module"].items():
        is_known = name in weights or name in model["buffer_names"] or name in model.get("shared_params", {})
        # Stage 3 leaves an empty placeholder in the module for every parameter.
        if isinstance(value, Tensor) and value.shape == (0,) and not is_known:
            raise UserError(f"The checkpoint was saved without its frozen parameters, such as {name}.")
    return weights


def _slice_across(flats: list[Tensor], start: int, count: int) -> list[Tensor]:
    """Return views of the elements `start : start + count` of the tensors, as if they were concatenated."""
    views = []
    for flat in flats:
        views.append(flat.detach()[max(0, start) : max(0, start + count)])
        start -= len(flat)
    return views


def _lazily_joined(parts: list[Tensor], shape: Sequence[int]) -> StoredTensor:
    """Return a tensor that is concatenated from `parts` when it is read. Padding at the end is dropped."""
    layout = Layout(tuple(shape), parts[0].dtype)
    if sum(map(len, parts)) < layout.elements:
        raise LookupError("a parameter lies beyond the end of the saved master weights")
    return StoredTensor(layout, lambda: torch.cat(parts)[: layout.elements].view(layout.shape))
