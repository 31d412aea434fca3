"""Files that other programs wrote: plain state dicts, and the original projects' checkpoints."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from ds_train.checkpoint.stored import UNNAMED, StoredModel, Weights, in_safetensors, stored
from ds_train.checkpoint.torch_files import load_torch_file
from ds_train.errors import UserError
from ds_train.registry import TASKS
from ds_train.task import ForeignFile

WRAPPERS = ("state_dict", "model", "module", "model_state_dict")
"""Keys under which training scripts commonly keep the state dict."""

SUFFIXES = (".ckpt", ".safetensors", ".bin", ".pt", ".pth")
"""In order of preference. A training file beside exported weights is the newer of the two."""

SLOTS = 10


def read_json(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise UserError(f"{path} is not a JSON object: {error}") from None


def weight_files(folder: Path) -> list[Path]:
    """The files of the one model in a folder. Of numbered checkpoints, that is the latest."""
    for suffix in SUFFIXES:
        files = sorted(path for path in folder.glob(f"*{suffix}") if not path.name.startswith("."))
        if index := next(filter(None, map(read_json, sorted(folder.glob(f"*{suffix}.index.json")))), None):
            return [folder / Path(name).name for name in sorted(set(index.get("weight_map", {}).values()))]
        # Variants such as model.fp16.safetensors repeat the plain file.
        files = [path for path in files if "." not in path.stem] or files
        files = [path for path in files if path.name.startswith("model")] or files  # Not the optimizer's.
        if len({re.sub(r"\d+", "", path.name) for path in files}) > 1 or any(
            "-of-" in path.name for path in files
        ):
            raise UserError(f"{folder} holds {files[0].name} and more, with no index. Name one file.")
        if files:
            return [max(files, key=_age)] if files[1:] else files
    raise UserError(f"{folder} holds no checkpoint and no weights.")


def _age(path: Path) -> list[int]:
    """A script that writes to a few slots in turn keeps the step inside the file."""
    numbers, step = [int(number) for number in re.findall(r"\d+", path.name)] or [0], None
    if numbers[-1] < SLOTS and path.suffix != ".safetensors":
        with suppress(UserError):
            step = content.get("step") if isinstance(content := load_torch_file(path), Mapping) else None
    return [step, *numbers] if isinstance(step, int) else numbers


def read_files(files: list[Path]) -> StoredModel:
    if all(file.suffix == ".safetensors" for file in files):
        return from_weights(files[0], in_safetensors(files))
    content: dict[str, Any] = {}
    for file in files:
        if not isinstance(part := load_torch_file(file), Mapping):
            raise UserError(f"{file} holds no state dict. Save the model's state_dict(), not the model.")
        content |= part
    if model := _original(files[0], content):
        return model
    inner = next((content[key] for key in WRAPPERS if isinstance(content.get(key), Mapping)), content)
    if not (tensors := {name: each for name, each in inner.items() if isinstance(each, Tensor)}):
        raise UserError(f"{files[0]} holds no state dict that we know. Its keys are {list(content)[:10]}.")
    return from_weights(files[0], stored(tensors))


def from_weights(path: Path, weights: Weights) -> StoredModel:
    if all(name.startswith("module.") for name in weights):  # Saved through DistributedDataParallel.
        weights = {name.removeprefix("module."): each for name, each in weights.items()}
    return _original(path, _OnDemand(weights)) or StoredModel(path, {UNNAMED: weights})


def _original(path: Path, content: Mapping[str, Any]) -> StoredModel | None:
    def beside(name: str) -> Mapping[str, Any]:
        file = path.parent / name
        found = load_torch_file(file) if file.is_file() and file.suffix != ".json" else read_json(file)
        return found if isinstance(found, Mapping) else {}

    file = ForeignFile(path.name, content, beside)
    for task in list(TASKS.everything().values()):
        try:
            original = task.read_original(file) if hasattr(task, "read_original") else None
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        if original:
            nets, ema = ({net: stored(each[net]) for net in each} for each in (original.nets, original.ema))
            config = {"task": original.task} if original.task else {}
            return StoredModel(path, nets, ema, config, clips=original.clips, assumed=original.assumed)
    return None


class _OnDemand(Mapping[str, Tensor]):
    """A family can look at the names, and only one that knows them causes any reading."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def __getitem__(self, name: str) -> Tensor:
        return self.weights[name].read()

    def __iter__(self) -> Iterator[str]:
        return iter(self.weights)

    def __len__(self) -> int:
        return len(self.weights)
