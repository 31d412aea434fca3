"""Checks that a model can take clips of a given size, and suggests sizes that would work."""

import torch
from torch import Tensor

from ds_train.errors import UserError, joined_with_or
from ds_train.task import Batch


def clip_size(batch: Batch, channels: int = 3) -> tuple[int, ...]:
    """Check that a batch is `{"video": uint8 (B, T, H, W, channels)}`, and return its T, H and W."""
    video = batch.get("video") if isinstance(batch, dict) else None
    if not isinstance(video, Tensor) or video.dtype != torch.uint8 or video.shape[4:] not in [(1,), (3,)]:
        form = f'{{"video": uint8 tensor (T, H, W, {channels})}}'
        raise UserError(f"the task needs samples of the form {form}.")
    if video.shape[4] != channels:
        kinds = {1: "grey", 3: "colour"}
        raise UserError(
            f"the model takes {kinds[channels]} frames, and got {kinds[video.shape[4]]} ones. "
            f"Set grey={channels == 1} in the data set."
        )
    return video.shape[1:4]


def check_sides(model: str, height: int, width: int, multiple: int) -> None:
    """Raise `UserError` unless height and width are multiples of `multiple`. The message names `model`."""
    for side in (height, width):
        if side % multiple:
            raise UserError(
                f"{model} takes frames whose sides are multiples of {multiple}, and got "
                f"{height}x{width}. Use {nearest_valid_sizes(side, multiple)} for {side}."
            )


def check_smallest_side(needed_by: str, height: int, width: int, side: int) -> None:
    """Raise `UserError` if the height or the width is below `side`. The message names `needed_by`."""
    if min(height, width) < side:
        raise UserError(f"{needed_by} needs frames of {side} pixels a side, and got {height}x{width}.")


def nearest_valid_sizes(value: int, multiple: int, offset: int = 0) -> str:
    """Name the positive sizes `k * multiple + offset` on either side of `value`, as in "16 or 32"."""
    below = max(0, value - offset) // multiple * multiple + offset
    return joined_with_or(size for size in (below, below + multiple) if size > 0)
