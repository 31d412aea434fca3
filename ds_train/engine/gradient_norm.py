"""Measures the norm of a sharded gradient, for clipping and for finding steps that are not finite.

DeepSpeed's own way copies each tensor to fp64, and has a collective and a wait for each parameter group.
"""

import torch
import torch.distributed as dist
from torch import Tensor

CPU_CHUNK = 2**16
"""A CPU adds up a tensor's squares one after another, which in fp32 is exact enough only for so many."""


def sharded_norm(shards: list[Tensor]) -> Tensor:
    """Return the fp32 norm of all ranks' shards together. All ranks must call this."""
    if shards[0].is_cpu:
        shards = [chunk for shard in shards for chunk in shard.reshape(-1).split(CPU_CHUNK)]
    squares = torch.stack(torch._foreach_norm(shards, 2, dtype=torch.float32)).double().square().sum()
    dist.all_reduce(squares)
    return squares.sqrt().float()
