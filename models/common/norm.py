"""Layer norm on the fastest kernel at hand."""

import functools
import importlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@functools.cache
def apex_layer_norm() -> Callable[..., Tensor] | None:
    """NVIDIA apex's kernel. Its import can succeed without the CUDA extension, so we try that first."""
    try:
        importlib.import_module("fused_layer_norm_cuda")
        from apex.normalization.fused_layer_norm import fused_layer_norm_affine
    except ImportError:
        return None
    return fused_layer_norm_affine


class LayerNorm(nn.LayerNorm):
    """Answers in the input's dtype.

    CUDA autocast would widen the result to fp32 and so double the activations that follow. The kernels
    compute in fp32 either way.
    """

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        with torch.autocast(x.device.type, enabled=False):
            if x.is_cuda and not torch.compiler.is_compiling() and (fused := apex_layer_norm()):
                return fused(x, weight, bias, self.normalized_shape, self.eps)
            return F.layer_norm(x, self.normalized_shape, weight, bias, self.eps)
