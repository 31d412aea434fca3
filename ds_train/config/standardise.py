"""Converts a task's networks to the dtype and memory layout that the engine and the checkpoints assume."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from ds_train.deferred.recording import recording
from ds_train.deferred.tensor import is_pending

HALF_DTYPES = (torch.float16, torch.bfloat16)


def standardise(net: nn.Module, *, force_fp32: bool = False) -> None:
    """Make every tensor contiguous and every gradient dense, and convert a half-precision network to fp32.

    The conversion happens if any trained parameter is in half precision, or if `force_fp32` is set. Frozen
    half-precision weights beside trained fp32 ones are the user's choice, and otherwise stay as they are.
    """
    force_fp32 = force_fp32 or any(
        weight.requires_grad and weight.dtype in HALF_DTYPES for weight in net.parameters()
    )
    for tensor in (*net.parameters(), *net.buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
            continue
        dtype = torch.float32 if force_fp32 and tensor.dtype in HALF_DTYPES else tensor.dtype
        if dtype != tensor.dtype or not _has_contiguous_strides(tensor):
            with recording() if is_pending(tensor) else nullcontext():
                tensor.data = tensor.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)
    for module in net.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False


def _has_contiguous_strides(tensor: Tensor) -> bool:
    """Tell whether the strides are exactly those of a new tensor of this shape.

    `is_contiguous` is not enough, since it ignores axes of length 1, as in a channels-last 1x1 kernel.
    """
    return tensor.stride() == torch.empty(tensor.shape, device="meta").stride()
