"""manifest.json: what a checkpoint holds besides tensors. docs/checkpoints.md describes the format."""

import json
import zlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ds_train.errors import UserError
from ds_train.storage.fingerprints import InitialWeights
from ds_train.storage.json_text import parse_json_object

FORMAT = "ds-train checkpoint"
VERSION = 1
NAME = "manifest.json"
DATA_FILE = "data.json"
"""The file beside the manifest that lists the training samples."""


class Damaged(UserError):
    """A checkpoint is not as it was written."""


class FileEntry(BaseModel):
    bytes: int
    crc32: int


class TensorEntry(BaseModel):
    shape: tuple[int, ...]
    dtype: str


class LateGroup(BaseModel):
    """Parameters that joined the optimizer late, and count their own steps."""

    parameters: list[str]
    counters: dict[str, float] | None
    """None before their first step."""


class NetState(BaseModel):
    updates: int
    skipped: int
    skipped_in_a_row: int
    loss_scaler: dict[str, int | float]
    optimizer: str
    optimizer_counters: dict[str, float]
    late_groups: list[LateGroup] = []
    ema_bias: float = 0.0
    """What the EMA's bias correction still divides out."""
    argument: str | None
    """The task's argument that this network is, if the config builds it."""
    aliases: dict[str, str]
    """Further names of tied tensors, and the name under which each is stored."""


class Best(BaseModel):
    metric: str
    value: float
    step: int


class Progress(BaseModel):
    step: int
    reported: bool = True
    """False if the job stopped in this step's evaluation, before its line of metrics.jsonl."""
    best: Best | None = None
    totals: dict[str, list[float]] = {}
    """With `latest`, what training has measured since the last line of metrics.jsonl."""
    latest: dict[str, int | float] = {}


class Manifest(BaseModel):
    progress: Progress
    nets: dict[str, NetState]
    config: dict[str, Any]
    predict_options: dict[str, Any] = {}
    origin: InitialWeights | None = None
    files: dict[str, FileEntry] = {}
    tensors: dict[str, TensorEntry] = {}

    def to_bytes(self) -> bytes:
        content = self.model_dump()
        whole = {"format": FORMAT, "version": VERSION, "crc32": _checksum(content), **content}
        return json.dumps(whole, indent=1).encode()


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def check_version(path: Path, version: object, known: int) -> None:
    if isinstance(version, int) and version > known:
        raise UserError(
            f"{path} has format version {version}, and this release reads {known}. Upgrade ds-train."
        )


def read_manifest(folder: Path) -> Manifest:
    try:
        content = parse_json_object((folder / NAME).read_bytes())
        check_version(folder, content.pop("version"), VERSION)
        if content.pop("format") != FORMAT or content.pop("crc32") != _checksum(content):
            raise Damaged(f"{folder} is damaged: {NAME} fails its checksum.")
        return Manifest.model_validate(content)
    except FileNotFoundError:
        raise Damaged(f"{folder} is damaged: {NAME} is missing.") from None
    except (AttributeError, KeyError, TypeError, ValidationError, ValueError):
        raise Damaged(f"{folder} is damaged: {NAME} cannot be parsed.") from None
