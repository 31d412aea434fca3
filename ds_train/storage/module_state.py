"""Lists the state of a module that checkpoints and exports save, and converts it for safetensors.

That state is its parameters, its persistent buffers and its extra state, which is whatever PyTorch's
`get_extra_state` hook returns.
"""

import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ds_train.errors import UserError

EXTRA_STATE = "_extra_state"
PACKED_MARKER = b"ds-train extra state"
"""Marks an extra state that is not a tensor. It is stored as uint8: these bytes, then `torch.save`'s bytes.
"""


def saved_buffers(module: nn.Module, *, aliases: bool = False) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield each persistent buffer's full name, the module that owns it, and its name in that module.

    Other buffers are constants, and are not saved. With `aliases`, a shared buffer appears under each of its
    names.
    """
    for prefix, owner in module.named_modules(remove_duplicate=not aliases):
        for name, _ in owner.named_buffers(recurse=False, remove_duplicate=not aliases):
            if name not in owner._non_persistent_buffers_set:
                yield f"{prefix}.{name}".lstrip("."), owner, name


def saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers. A tied tensor appears under each of its names."""
    buffers = {key: getattr(owner, name) for key, owner, name in saved_buffers(module, aliases=True)}
    return dict(module.named_parameters(remove_duplicate=False)) | buffers


def as_stored(tensor: Tensor) -> Tensor:
    """Return a view of a tensor that safetensors can hold.

    That format's only complex type is complex64, so other complex types become pairs of real numbers.
    """
    tensor = tensor.detach()
    return torch.view_as_real(tensor) if tensor.is_complex() and tensor.dtype != torch.complex64 else tensor


def shape_fits(shape: tuple[int, ...], tensor: Tensor) -> bool:
    """Tell whether stored values of this shape can fill a tensor, directly or as its real pairs."""
    return shape in (tensor.shape, as_stored(tensor).shape)


def copy_into(tensor: Tensor, values: Tensor) -> None:
    """Fill a module's tensor from stored values, which may be the real pairs of a complex tensor."""
    (tensor.detach() if values.shape == tensor.shape else as_stored(tensor)).copy_(values)


def extra_state_owners(module: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that define `get_extra_state`, by their keys in a state dict."""
    return {
        f"{prefix}.{EXTRA_STATE}".lstrip("."): owner
        for prefix, owner in module.named_modules()
        if type(owner).get_extra_state is not nn.Module.get_extra_state
    }


def pack_extra_state(state: Any) -> Tensor:
    """Encode an extra state as one tensor."""
    if isinstance(state, Tensor):
        return state.detach()
    return torch.frombuffer(bytearray(PACKED_MARKER + to_bytes(state)), dtype=torch.uint8)


def unpack_extra_state(tensor: Tensor) -> Any:
    """Restore an extra state from the result of `pack_extra_state`."""
    data = tensor.numpy().tobytes() if tensor.dtype == torch.uint8 else b""
    return from_bytes(data.removeprefix(PACKED_MARKER)) if data.startswith(PACKED_MARKER) else tensor


def to_bytes(state: Any) -> bytes:
    """Serialise a value with `torch.save`."""
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def from_bytes(data: bytes, device: torch.device | str = "cpu") -> Any:
    """Load the result of `to_bytes`. Tensors from the CPU stay there, and those from a GPU go to `device`."""

    def map_location(storage: Any, location: str) -> Any:
        return storage if "cpu" in (location, str(device)) else storage.to(device=torch.device(device))

    try:
        return torch.load(io.BytesIO(data), weights_only=True, map_location=map_location)
    except pickle.UnpicklingError:
        raise UserError("it holds an object that cannot be loaded without running code") from None


def unsharded_state(module: nn.Module) -> Mapping[str, Tensor]:
    """Return all saved state of a module that is not sharded, in the form in which files hold it."""
    owners = extra_state_owners(module)
    extra = {name: pack_extra_state(owner.get_extra_state()) for name, owner in owners.items()}
    return {name: as_stored(tensor) for name, tensor in saved_tensors(module).items()} | extra
