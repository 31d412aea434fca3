"""Folders on this machine or on Hugging Face, by one kind of name."""

import re
from collections.abc import Sequence
from pathlib import Path

from ds_train.errors import UserError

FILE_ENDINGS = (".ckpt", ".safetensors", ".bin", ".pt", ".pth", ".json")


def fetch(name: str, patterns: Sequence[str]) -> Path:
    """The path itself, or a folder with those files of `owner/model` or any `owner/model/sub/folder`."""
    if (path := Path(name).expanduser()).exists():
        return path
    # A mistyped path should not be sent to the hub, so a name must not look like one.
    parts = re.fullmatch(r"(\w[\w.-]*)/(\w[\w.-]*)((?:/\w[\w.+= -]*)*)/?", name)
    if not parts or Path(parts[1]).exists() or name.endswith(FILE_ENDINGS):
        raise UserError(f"{name} does not exist.")
    import huggingface_hub

    inner = f"{parts[3][1:]}/" if parts[3] else ""
    try:
        folder = huggingface_hub.snapshot_download(
            f"{parts[1]}/{parts[2]}",
            allow_patterns=[inner + pattern for pattern in patterns],
            ignore_patterns=f"{inner}*/*",
        )
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is no path, and Hugging Face did not serve a model of that name: {reason}"
        ) from None
    return Path(folder, inner)
