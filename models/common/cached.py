"""Keeps the generated data of the tiny configs in the cache."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from ds_train.errors import UserError
from ds_train.storage.cache import cache_folder


def cached_folder(name: str, write: Callable[[Path], None]) -> str:
    """Each rank that finds it missing writes a copy, and the first to finish puts its own in place."""
    folder = cache_folder().absolute() / name
    if not folder.is_dir():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
                write(staged := Path(temporary, name))
                staged.rename(folder)
        except OSError as error:
            if not folder.is_dir():
                raise UserError(
                    f"{folder} cannot be written: {error.strerror}. Set DS_TRAIN_CACHE."
                ) from None
    return str(folder)
