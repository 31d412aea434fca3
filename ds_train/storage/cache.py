"""Finds the folder in which ds-train caches what it can compute again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Return `$DS_TRAIN_CACHE`, or else ds-train's folder in `$XDG_CACHE_HOME` or ~/.cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ds-train")
    return Path(os.environ.get("DS_TRAIN_CACHE") or default).expanduser()
