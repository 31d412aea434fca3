"""Keeps the synthetic data of the tiny example configs in the cache, so that it is generated only once."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from ds_train.errors import UserError
from ds_train.storage.cache import cache_folder


def cached_folder(name: str, write: Callable[[Path], None]) -> str:
    """Return the cache's folder `name`. If it is missing, `write(path)` is called to create it.

    Several ranks may find it missing at once. Each writes a temporary copy, and the first to finish renames
    its copy into place.
    """
    folder = cache_folder().absolute() / name
    if not folder.is_dir():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
                write(staged := Path(temporary, name))
                staged.rename(folder)
        except OSError as error:
            if not folder.is_dir():
                advice = "Set DS_TRAIN_CACHE to a writable folder."
                raise UserError(f"{folder} cannot be written: {error.strerror}. {advice}") from None
    return str(folder)
