"""What a checkpoint or an export keeps of a module: its parameters, persistent buffers and extra state."""

import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ds_train.errors import UserError

EXTRA_STATE = "_extra_state"
PACKED = b"ds-train extra state"
"""An extra state that is no tensor is stored as a uint8 one: these bytes, and then `torch.save`'s."""


def saved_buffers(module: nn.Module, *, aliases: bool = False) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield the full name, owner and own name of each persistent buffer. The others are constants."""
    for prefix, owner in module.named_modules(remove_duplicate=not aliases):
        for name, _ in owner.named_buffers(recurse=False, remove_duplicate=not aliases):
            if name not in owner._non_persistent_buffers_set:
                yield f"{prefix}.{name}".lstrip("."), owner, name


def saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers. A tied one appears under each of its names."""
    buffers = {name: getattr(owner, own) for name, owner, own in saved_buffers(module, aliases=True)}
    return dict(module.named_parameters(remove_duplicate=False)) | buffers


def as_stored(tensor: Tensor) -> Tensor:
    """Return a view that safetensors can hold. Of the complex types it has only complex64."""
    tensor = tensor.detach()
    return torch.view_as_real(tensor) if tensor.is_complex() and tensor.dtype != torch.complex64 else tensor


def fits(shape: tuple[int, ...], tensor: Tensor) -> bool:
    return shape in (tuple(tensor.shape), tuple(as_stored(tensor).shape))


def copy_into(tensor: Tensor, values: Tensor) -> None:
    """Fill a module's tensor from stored values, which may be the real pairs of a complex one."""
    (tensor.detach() if values.shape == tensor.shape else as_stored(tensor)).copy_(values)


def extra_state_owners(module: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that define `get_extra_state`, by their keys in a state dict."""
    return {
        f"{prefix}.{EXTRA_STATE}".lstrip("."): owner
        for prefix, owner in module.named_modules()
        if type(owner).get_extra_state is not nn.Module.get_extra_state
    }


def pack_extra_state(state: Any) -> Tensor:
    """Return an extra state as one tensor."""
    if isinstance(state, Tensor):
        return state.detach()
    return torch.frombuffer(bytearray(PACKED + to_bytes(state)), dtype=torch.uint8)


def unpack_extra_state(tensor: Tensor) -> Any:
    data = tensor.numpy().tobytes() if tensor.dtype == torch.uint8 else b""
    return from_bytes(data.removeprefix(PACKED)) if data.startswith(PACKED) else tensor


def to_bytes(state: Any) -> bytes:
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def from_bytes(data: bytes, device: torch.device | str = "cpu") -> Any:
    """Tensors that were on the CPU stay there. Those of any GPU go to `device`."""

    def placed(storage: Any, location: str) -> Any:
        return storage if "cpu" in (location, str(device)) else storage.to(device=torch.device(device))

    try:
        return torch.load(io.BytesIO(data), weights_only=True, map_location=placed)
    except pickle.UnpicklingError:
        raise UserError("it holds an object that cannot be loaded without running code") from None


def whole_state(module: nn.Module) -> Mapping[str, Tensor]:
    """Return all that is kept of a module that is not sharded, in the form in which files hold it."""
    extra = {
        name: pack_extra_state(owner.get_extra_state()) for name, owner in extra_state_owners(module).items()
    }
    return {name: as_stored(tensor) for name, tensor in saved_tensors(module).items()} | extra
