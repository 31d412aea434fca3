"""Brings the networks that a task has built into the form that the engine and the file formats assume."""

import torch
from torch import Tensor, nn

HALF = (torch.float16, torch.bfloat16)


def standardise(net: nn.Module, *, widen: bool = False) -> None:
    """Give every tensor the usual strides and dense gradients, and make a half-precision network fp32.

    Frozen half-precision weights beside trained fp32 ones are the user's choice. Only `widen` changes them.
    """
    widen = widen or any(
        parameter.requires_grad and parameter.dtype in HALF for parameter in net.parameters()
    )
    for tensor in (*net.parameters(), *net.buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
            continue
        dtype = torch.float32 if widen and tensor.dtype in HALF else tensor.dtype
        if dtype != tensor.dtype or not _has_usual_strides(tensor):
            tensor.data = tensor.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)
    for module in net.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False


def _has_usual_strides(tensor: Tensor) -> bool:
    """`is_contiguous` overlooks the axes of length 1, which a channels-last 1x1 kernel has."""
    return tensor.stride() == torch.empty(tensor.shape, device="meta").stride()
