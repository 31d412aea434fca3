"""Reads `torch.save` files without running any code that they name."""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from ds_train.errors import UserError


class Inert:
    """A placeholder for a class or function that a file names. It accepts anything, and does nothing."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def load_torch_file(path: Path) -> Any:
    """Load a PyTorch file onto the CPU with `weights_only`, or raise `UserError`.

    Training scripts often save other objects beside their tensors. Those come back as `Inert` placeholders.
    """
    try:
        zipped = zipfile.is_zipfile(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
        placeholders: list[Any] = [(type("Inert", (Inert,), {}), name) for name in names]
        with torch.serialization.safe_globals(placeholders), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from None
    except (EOFError, LookupError, RuntimeError, TypeError, ValueError, pickle.UnpicklingError):
        raise UserError(
            f"{path} is damaged, is no PyTorch file, or cannot be loaded without running its code. If you "
            "trust it, load it yourself and save its tensors as safetensors."
        ) from None
