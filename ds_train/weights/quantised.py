"""Dequantises int8, fp8 and fp4 weights as they are read.

A quantised file stores a weight as small numbers, its codes, and as companion tensors: scales and perhaps
zero points. The weight is (codes - zero point) * scales. Each library names the companions differently.
Packed formats, which put several codes into one element, are refused.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from ds_train.errors import UserError, first_few
from ds_train.storage.tensor_files import Layout
from ds_train.weights.stored import StoredTensor, Weights

SCALE_SUFFIXES = ("_scale", "_scale_2", "_scale_inv", "_scales", ".scale", "._scale")
"""A scale's name is its tensor's name with one of these. Despite its name, `_scale_inv` multiplies too."""
LAYER_SCALES = ("scale_weight", "scale", "scales", "SCB")
"""Names of a scale that is stored in the same layer as `weight`."""
ZERO_POINT_SUFFIXES = ("_zero_point", ".zero_point")
KERNEL_ONLY = re.compile(
    r"(input|output|[kvq])_(scale|zero_point)(_ub)?|scale_input|scaled_fp8|comfy_quant|weight_format"
)
"""Matches tensors that only a quantised kernel needs, such as the scale of its input."""
PACKED = re.compile(r"(.*\.)?(qweight|weight_packed|absmax|_packed_params|W_q)")
"""Matches the tensors of packed formats, such as GPTQ, AWQ and NF4."""
FP8_BLOCK = 128
"""The side of the blocks that usually share one scale in fp8. The last block of a row may be shorter."""
WAY_OUT = "Start from the model's unquantised files, or dequantise it with its own library and save that."


def dequantised(weights: Weights) -> Weights:
    """Replace each quantised tensor and its companions with one fp32 tensor that is computed when read.

    Its `parts` keep the original tensors, for a network that is itself quantised.
    """
    layers = defaultdict(list)
    for name in weights:
        layers[name.rpartition(".")[0]].append(name)
    joined = {}
    for name, tensor in weights.items():
        # Scales and zero points may have a one-byte dtype too, but are no codes.
        if _holds_codes(tensor.layout.dtype) and not re.search("scale|zero_point", _leaf_name(name)):
            weight_name = name.removesuffix("._data")  # quanto keeps the codes in `weight._data`.
            if companions := _companions(weight_name, weights, layers):
                parts = {part: weights[part] for part in (name, *companions)}
                layout = Layout(tensor.layout.shape, torch.float32)
                read = partial(_dequantise, weight_name, parts)
                joined[weight_name] = StoredTensor(
                    layout, read, parts, tensor.versions, partial(_some_of, read)
                )
    consumed = {part for tensor in joined.values() for part in tensor.parts}
    return {name: tensor for name, tensor in weights.items() if name not in consumed} | joined


def _some_of(read: Callable[[], Tensor], elements: range) -> Tensor:
    return read().flatten()[elements.start : elements.stop : elements.step]


def adapt_to_module(weights: Weights, targets: Mapping[str, Tensor]) -> Weights:
    """Return the weights in the form that a module needs, given its own tensors as `targets`.

    A module that has tensors for the codes and scales gets them unchanged. Raise `UserError` for codes that
    it would misread: packed ones, and integers without a scale.
    """
    result: Weights = {}
    for name, tensor in weights.items():
        renamed = _renamed_parts(name, tensor)
        if renamed and renamed.keys() <= targets.keys():
            result |= renamed
        elif name in targets or not KERNEL_ONLY.fullmatch(_leaf_name(name)):
            result[name] = tensor
    if packed := [name for name in result if _is_packed(name, result[name], targets)]:
        raise UserError(f"its weights are quantised and packed ({first_few(packed)}). {WAY_OUT}")
    if unscaled := [
        name
        for name, tensor in result.items()
        if tensor.layout.dtype in (torch.int8, torch.uint8)
        and isinstance(target := targets.get(name), nn.Parameter)
        and target.is_floating_point()
    ]:
        raise UserError(
            f"it has quantised int8 codes for {first_few(unscaled)}, but no scale of a known kind. {WAY_OUT}"
        )
    return result


def _is_packed(name: str, tensor: StoredTensor, targets: Mapping[str, Tensor]) -> bool:
    """Return whether a tensor is packed, judging by its name or by rows of half the module's length.

    Such rows have two 4-bit codes in each byte. They are not unpacked, since libraries differ in the order.
    """
    if name not in targets:
        return bool(PACKED.fullmatch(name))
    shape, codes = tensor.layout.shape, next(iter(tensor.parts.values()), None)
    if not codes or not shape or codes.layout.dtype.is_floating_point:
        return False
    return targets[name].shape == (*shape[:-1], 2 * shape[-1])


def _holds_codes(dtype: torch.dtype) -> bool:
    """Return whether a dtype can hold quantised codes, as every one-byte type but bool can."""
    return dtype.itemsize == 1 and dtype != torch.bool


def _leaf_name(name: str) -> str:
    """Return the last part of a dotted name, such as "weight"."""
    return name.rpartition(".")[2]


def _companions(name: str, weights: Weights, layers: Mapping[str, list[str]]) -> list[str]:
    """Return the names of a tensor's scales and zero points, including any of an unknown kind.

    `layers` lists the tensor names in each layer.
    """
    layer = name.rpartition(".")[0]
    found = [name + suffix for suffix in (*SCALE_SUFFIXES, *ZERO_POINT_SUFFIXES) if name + suffix in weights]
    if _leaf_name(name) == "weight":  # Any name in its layer with a word such as "scale" or "zeros" counts.
        found += [
            other
            for other in layers[layer]
            if re.search("(^|_)(scales?|zeros?|absmax|offset)($|_)|^SCB$", leaf := _leaf_name(other))
            and not (other in found or KERNEL_ONLY.fullmatch(leaf) or leaf.startswith("bias"))
        ]
    return found


def _renamed_parts(name: str, tensor: StoredTensor) -> Weights:
    """Return a tensor's codes and companions under the prefix of `name`, which may have been renamed."""
    if not tensor.parts:
        return {}
    original_name = next(iter(tensor.parts)).removesuffix("._data")
    old_prefix, new_prefix = (full.removesuffix(_leaf_name(full)) for full in (original_name, name))
    return {new_prefix + part.removeprefix(old_prefix): stored for part, stored in tensor.parts.items()}


def _dequantise(name: str, parts: Weights) -> Tensor:
    """Compute the weight `name` from `parts`, which has its codes first and then their companions."""
    codes, *companions = parts
    if parts[codes].layout.dtype == torch.uint8 and f"{name}_scale_2" in parts:  # NVIDIA's packed fp4.
        raise UserError(f"{name} is quantised and packed. {WAY_OUT}")
    values, factors = parts[codes].read().float(), []
    for part in companions:
        suffix, leaf, companion = part.removeprefix(name), _leaf_name(part), parts[part].read()
        if suffix in ZERO_POINT_SUFFIXES or leaf == "zero_point":
            values = values - _per_element(companion.float(), values.shape, part)
        elif (suffix in SCALE_SUFFIXES or leaf in LAYER_SCALES) and companion.is_floating_point():
            # bitsandbytes' SCB is each row's largest magnitude, which the code 127 stands for.
            scales = companion.float() / (127 if leaf == "SCB" else 1)
            factors.append(_per_element(scales, values.shape, part))
        else:
            raise UserError(f"{name} is quantised with {part}, an unknown kind of scale. {WAY_OUT}")
    return math.prod(factors, start=values)


def _per_element(scales: Tensor, shape: torch.Size, name: str) -> Tensor:
    """Expand scales for the whole tensor, each row, each column or each block to broadcast over `shape`."""
    if scales.numel() == 1:
        return scales.reshape(())
    if scales.ndim == 1 and len(scales) == shape[-1] != shape[0]:
        return scales
    while scales.ndim > len(shape) and scales.shape[-1] == 1:
        scales = scales.squeeze(-1)
    scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.ndim))
    for axis, (count, length) in enumerate(zip(scales.shape, shape, strict=False)):
        is_fp8_block = math.ceil(length / FP8_BLOCK) == count and (length % count or name.endswith("_inv"))
        if scales.ndim != len(shape) or (length % count and not is_fp8_block):
            raise UserError(
                f"the scales in {name} do not fit a quantised tensor of {tuple(shape)}. {WAY_OUT}"
            )
        if count > 1:
            block = FP8_BLOCK if is_fp8_block else length // count
            scales = scales.repeat_interleave(block, axis).narrow(axis, 0, length)
    return scales
