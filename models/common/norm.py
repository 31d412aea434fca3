"""Defines a layer norm that keeps its input's dtype, and uses NVIDIA apex's fused kernel if installed."""

import functools
import importlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@functools.cache
def apex_layer_norm() -> Callable[..., Tensor] | None:
    """Return NVIDIA apex's fused layer norm, or None if it is not installed.

    apex can be imported even when its CUDA extension is missing, so the extension is tried first.
    """
    try:
        importlib.import_module("fused_layer_norm_cuda")
        from apex.normalization.fused_layer_norm import fused_layer_norm_affine
    except ImportError:
        return None
    return fused_layer_norm_affine


class LayerNorm(nn.LayerNorm):
    """A layer norm whose output has the dtype of its input.

    CUDA autocast would widen the output to fp32, and so double the memory of the activations that follow.
    The kernels compute in fp32 either way.
    """

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        with torch.autocast(x.device.type, enabled=False):
            if x.is_cuda and not torch.compiler.is_compiling() and (fused := apex_layer_norm()):
                return fused(x, weight, bias, self.normalized_shape, self.eps)
            return F.layer_norm(x, self.normalized_shape, weight, bias, self.eps)
