"""Resolves a model's name, which is a local path or a Hugging Face repository, to a local path."""

import re
from collections.abc import Sequence
from pathlib import Path

from ds_train.errors import UserError

FILE_ENDINGS = (".ckpt", ".safetensors", ".bin", ".pt", ".pth", ".json")
HUB_NAME = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?P<folder>(?:/\w[\w.+= -]*)*)/?")


def fetch(name: str, patterns: Sequence[str]) -> Path:
    """Return `name` as a path if it exists. Otherwise download it from Hugging Face and return the folder.

    A name on the hub is `owner/model` or `owner/model/sub/folder`. Only the files directly in that folder
    that match the glob `patterns` are downloaded.
    """
    if (path := Path(name).expanduser()).exists():
        return path
    # A mistyped path should not be sent to the hub, so a name that looks like a path is refused.
    match = HUB_NAME.fullmatch(name)
    if not match or Path(match["owner"]).exists() or name.endswith(FILE_ENDINGS):
        raise UserError(f"{name} does not exist.")
    import huggingface_hub

    subfolder = f"{match['folder'][1:]}/" if match["folder"] else ""
    try:
        folder = huggingface_hub.snapshot_download(
            match["repository"],
            allow_patterns=[subfolder + pattern for pattern in patterns],
            ignore_patterns=f"{subfolder}*/*",
        )
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is no path, and Hugging Face did not serve a model of that name: {reason}"
        ) from None
    return Path(folder, subfolder)
