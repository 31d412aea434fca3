"""Reads int8, fp8 and fp4 weights as the values that they stand for: their codes times their scales."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from ds_train.errors import UserError, first_few
from ds_train.storage.tensor_files import Layout
from ds_train.weights.stored import StoredTensor, Weights

SCALES = ("_scale", "_scale_2", "_scale_inv", "_scales", ".scale", "._scale")
"""Endings on a tensor's own name. Despite its name, `_scale_inv` multiplies too."""
LAYER_SCALES = ("scale_weight", "scale", "scales", "SCB")
"""Names beside a layer's `weight`."""
ZERO_POINTS = ("_zero_point", ".zero_point")
FOR_KERNELS = re.compile(
    r"(input|output|[kvq])_(scale|zero_point)(_ub)?|scale_input|scaled_fp8|comfy_quant|weight_format"
)
"""Names of what only a quantised kernel needs, such as the scale of its input."""
PACKED = re.compile(r"(.*\.)?(qweight|weight_packed|absmax|_packed_params|W_q)")
BLOCK = 128
"""The side of fp8's usual blocks, of which the last in a row may be cut short."""
WAY_OUT = "Start from the model's unquantised files, or dequantise it with its own library and save that."


def dequantised(weights: Weights) -> Weights:
    """Join each quantised tensor with its scales. The parts remain, for a quantised network."""
    layers = defaultdict(list)
    for name in weights:
        layers[name.rpartition(".")[0]].append(name)
    joined = {}
    for name, tensor in weights.items():
        if _holds_codes(tensor.layout.dtype) and not re.search("scale|zero_point", _own_name(name)):
            whole = name.removesuffix("._data")
            if companions := _companions(whole, weights, layers):
                joined[whole] = _joined(whole, name, companions, weights)
    consumed = {part for tensor in joined.values() for part in tensor.parts}
    return {name: tensor for name, tensor in weights.items() if name not in consumed} | joined


def as_module_needs(weights: Weights, own: Mapping[str, Tensor]) -> Weights:
    """Return codes and scales where a module has a place for them, and refuse codes that it would misread."""
    result: Weights = {}
    for name, tensor in weights.items():
        renamed = _renamed_parts(name, tensor)
        if renamed and renamed.keys() <= own.keys():
            result |= renamed
        elif name in own or not FOR_KERNELS.fullmatch(_own_name(name)):
            result[name] = tensor
    if packed := [name for name in result if _is_packed(name, result[name], own)]:
        raise UserError(f"its weights are quantised and packed ({first_few(packed)}). {WAY_OUT}")
    if unscaled := [
        name
        for name, tensor in result.items()
        if tensor.layout.dtype in (torch.int8, torch.uint8)
        and isinstance(target := own.get(name), nn.Parameter)
        and target.is_floating_point()
    ]:
        raise UserError(
            f"it has quantised int8 codes for {first_few(unscaled)}, but no scale that we know. {WAY_OUT}"
        )
    return result


def _is_packed(name: str, tensor: StoredTensor, own: Mapping[str, Tensor]) -> bool:
    """Two 4-bit codes in a byte make a row half as long. Libraries differ in which of them comes first."""
    if name not in own:
        return bool(PACKED.fullmatch(name))
    shape, codes = tensor.layout.shape, next(iter(tensor.parts.values()), None)
    return bool(codes and shape and not codes.layout.dtype.is_floating_point) and own[name].shape == (
        *shape[:-1],
        2 * shape[-1],
    )


def _holds_codes(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 and dtype != torch.bool


def _own_name(name: str) -> str:
    return name.rpartition(".")[2]


def _companions(name: str, weights: Weights, layers: Mapping[str, list[str]]) -> list[str]:
    """Return the names of a tensor's scales and zero points, and of what looks like further ones."""
    layer = name.rpartition(".")[0]
    found = [name + ending for ending in (*SCALES, *ZERO_POINTS) if name + ending in weights]
    if _own_name(name) == "weight":
        found += [
            other
            for other in layers[layer]
            if re.search("(^|_)(scales?|zeros?|absmax|offset)($|_)|^SCB$", own := _own_name(other))
            and not (other in found or FOR_KERNELS.fullmatch(own) or own.startswith("bias"))
        ]
    return found


def _joined(name: str, codes: str, companions: list[str], weights: Weights) -> StoredTensor:
    parts = {part: weights[part] for part in (codes, *companions)}
    layout = Layout(weights[codes].layout.shape, torch.float32)
    return dataclasses.replace(
        weights[codes], layout=layout, read=partial(_read, name, codes, parts), parts=parts
    )


def _renamed_parts(name: str, tensor: StoredTensor) -> Weights:
    """The tensor may have got another prefix since its parts were joined."""
    if not tensor.parts:
        return {}
    before = next(iter(tensor.parts)).removesuffix("._data")
    old, new = (whole.removesuffix(_own_name(whole)) for whole in (before, name))
    return {new + part.removeprefix(old): stored for part, stored in tensor.parts.items()}


def _read(name: str, codes: str, parts: Weights) -> Tensor:
    if parts[codes].layout.dtype == torch.uint8 and f"{name}_scale_2" in parts:  # As NVFP4 has it.
        raise UserError(f"{name} is quantised and packed. {WAY_OUT}")
    values, factors = parts[codes].read().float(), []
    for part in (part for part in parts if part != codes):
        ending, companion = part.removeprefix(name), parts[part].read()
        if ending in ZERO_POINTS or _own_name(part) == "zero_point":
            values = values - _spread(companion.float(), values.shape, part)
        elif (ending in SCALES or _own_name(part) in LAYER_SCALES) and companion.is_floating_point():
            # bitsandbytes keeps each row's largest magnitude, which the code 127 stands for.
            factors.append(
                _spread(companion.float() / (127 if _own_name(part) == "SCB" else 1), values.shape, part)
            )
        else:
            raise UserError(
                f"{name} is quantised with {part}, a kind of scale that we do not know. {WAY_OUT}"
            )
    return math.prod(factors, start=values)


def _spread(scales: Tensor, shape: torch.Size, name: str) -> Tensor:
    """Return a scale for each element, from one for the tensor, for each row, or for each block."""
    if scales.numel() == 1:
        return scales.reshape(())
    if scales.ndim == 1 and len(scales) == shape[-1] != shape[0]:
        return scales
    while scales.ndim > len(shape) and scales.shape[-1] == 1:
        scales = scales.squeeze(-1)
    scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.ndim))
    for axis, (count, length) in enumerate(zip(scales.shape, shape, strict=False)):
        is_usual = math.ceil(length / BLOCK) == count and (length % count or name.endswith("_inv"))
        if scales.ndim != len(shape) or (length % count and not is_usual):
            raise UserError(
                f"the scales in {name} do not fit a quantised tensor of {tuple(shape)}. {WAY_OUT}"
            )
        if count > 1:
            block = BLOCK if is_usual else length // count
            scales = scales.repeat_interleave(block, axis).narrow(axis, 0, length)
    return scales
