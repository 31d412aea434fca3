"""Shards a network for ZeRO-3 one parameter at a time, so that no rank ever holds all of it.

DeepSpeed would move the whole network to the GPU first. Here a rank makes only its own range of a deferred
parameter (see deferred/), and for one that comes from a file it reads only that range.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ds_train.deferred.recording import elements_of
from ds_train.deferred.tensor import is_pending, replace_data
from ds_train.distributed.ranks import Ranks
from ds_train.engine import internals
from ds_train.engine.hardware import return_freed_memory


def shard_range(elements: int, ranks: Ranks) -> range:
    """Return the elements of a flattened parameter that ZeRO-3 gives this rank."""
    size = -(-elements // ranks.size)
    return range(min(ranks.rank * size, elements), min((ranks.rank + 1) * size, elements))


def shard_parameters(
    model: nn.Module, settings: dict[str, Any], half: torch.dtype | None, ranks: Ranks
) -> Iterator[tuple[Tensor, Tensor]]:
    """Shard the model and move it to the device. All ranks must call this, and exhaust it.

    `half` is the dtype of half-precision weights, if the run has those. Each parameter that is rounded to it
    is yielded, with the exact values of this rank's range.
    """
    shard = internals.parameter_sharder(settings, half)
    dtypes = internals.parameter_dtypes(model, settings, half)
    # A real parameter may have been drawn from a generator that we do not seed, so it takes rank 0's values.
    is_real = ranks.gather("".join("01"[not is_pending(parameter)] for parameter in dtypes))
    for number, (parameter, dtype) in enumerate(dtypes.items()):
        own = shard_range(parameter.numel(), ranks)
        if any(flags[number] == "1" for flags in is_real):
            exact = _on_rank_0(parameter, ranks)[own.start : own.stop]
        else:
            exact = elements_of(parameter, own)
        whole = torch.empty(parameter.shape, dtype=dtype, device=ranks.device)  # Only our range is written.
        whole.view(-1)[own.start : own.stop].copy_(exact)
        is_rounded = dtype != parameter.dtype
        replace_data(parameter, whole)
        shard(parameter)
        if is_rounded or internals.is_stored_quantised(parameter):
            yield parameter, exact.to("cpu", copy=True)
        del exact, whole
        return_freed_memory()
    for buffer in model.buffers():
        if buffer.device != ranks.device:
            replace_data(buffer, buffer.to(ranks.device))


def _on_rank_0(parameter: Tensor, ranks: Ranks) -> Tensor:
    """Return the flattened values that the parameter has on rank 0."""
    values = elements_of(parameter, range(parameter.numel())).to(ranks.device)
    if ranks.size > 1 and len(values):
        dist.broadcast(values.view(torch.uint8), src=0)
    return values
