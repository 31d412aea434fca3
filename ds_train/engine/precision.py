"""Lets a task ignore the precision: its batches, buffers and helpers stay in fp32 under all of them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from ds_train.config.schema import Precision

_COMPUTE_DTYPES = {"bf16": torch.bfloat16, "bf16-true": torch.bfloat16, "fp16": torch.float16}


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    """Entered inside the engine's forward, which would switch off one from outside.

    DeepSpeed's own `torch_autocast` would do too, but makes it ignore `communication_data_type`. With
    half-precision weights, autocast brings fp32 inputs to them. Its cache would hold on to ZeRO-3's weights.
    """
    dtype = _COMPUTE_DTYPES.get(precision)
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def widen_norms(module: nn.Module) -> None:
    """Show norm layers their half-precision weights in fp32, or they refuse fp32 statistics and inputs."""
    for layer in module.modules():
        if isinstance(layer, _NormBase | nn.GroupNorm) or type(layer).forward is nn.LayerNorm.forward:
            layer.forward = functools.partial(_with_fp32_weights, layer, layer.forward)


def _with_fp32_weights(layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # An instance attribute hides the parameter of the same name, and leaves it registered.
    wide = {name: parameter.float() for name, parameter in layer.named_parameters(recurse=False)}
    layer.__dict__.update(wide)
    try:
        return forward(*args, **kwargs)
    finally:
        for name in wide:
            del layer.__dict__[name]
