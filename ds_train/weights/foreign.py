"""Files that other programs wrote: plain state dicts, and the original projects' checkpoints."""

import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from ds_train.errors import UserError
from ds_train.formats import ForeignFile
from ds_train.registry import FORMATS
from ds_train.storage.json_text import parse_json_object
from ds_train.storage.module_state import EXTRA_STATE, pack_extra_state
from ds_train.storage.torch_files import load_torch_file
from ds_train.weights.quantised import dequantised
from ds_train.weights.stored import UNNAMED, StoredModel, StoredTensor, Weights, in_safetensors, stored

WRAPPERS = ("state_dict", "model", "module", "model_state_dict")
"""Keys under which training scripts commonly keep the state dict."""

SUFFIXES = (".ckpt", ".safetensors", ".bin", ".pt", ".pth")
"""In order of preference. A training file beside exported weights is the newer of the two."""

INDEX = ".index.json"
MODEL_FILE = re.compile(r"(pytorch_|diffusion_pytorch_|adapter_)?model")
"""How the weights' names start, among the optimizer's and the other files of a trainer's checkpoint."""
SLOTS = 10


def read_json(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        return parse_json_object(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not a JSON object: {error}") from None


def indexed_files(index: Path) -> list[Path]:
    """Return the files that one of Hugging Face's index files lists."""
    if not isinstance(places := (read_json(index) or {}).get("weight_map"), dict) or not places:
        raise UserError(f"{index} is no index of weights: it has no `weight_map`.")
    return [index.with_name(Path(name).name) for name in sorted(set(map(str, places.values())))]


def weight_files(path: Path) -> list[Path]:
    """Return the files of the model that a path stands for. Of numbered checkpoints, it is the latest."""
    if not path.is_dir():
        return indexed_files(path) if re.search(r"\.index(\.\w+)?\.json$", path.name) else [path]
    for suffix in SUFFIXES:
        if indexes := sorted(path.glob(f"[!.]*{suffix}{INDEX}"), key=lambda index: len(index.name)):
            return indexed_files(indexes[0])
        files = sorted(path.glob(f"[!.]*{suffix}"))
        # Variants such as model.fp16.safetensors repeat the plain file.
        files = [file for file in files if "." not in file.stem] or files
        files = [file for file in files if MODEL_FILE.match(file.name)] or files
        if len({re.sub(r"\d+", "", file.name) for file in files}) > 1 or any(
            "-of-" in file.name for file in files
        ):
            raise UserError(f"{path} holds {files[0].name} and more, with no index. Name one file.")
        if files:
            return [max(files, key=_age)] if files[1:] else files
    raise UserError(f"{path} holds no checkpoint and no weights.")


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
    metadata: dict[str, Any] = {}
    for file in files:
        if not isinstance(part := load_torch_file(file), Mapping):
            raise UserError(f"{file} holds no state dict. Save the model's state_dict(), not the model.")
        content |= part
        metadata |= getattr(part, "_metadata", {})
    if model := _original(files[0], content):
        return model
    inner = next((content[key] for key in WRAPPERS if isinstance(content.get(key), Mapping)), content)
    if not (weights := _weights_of(inner, getattr(inner, "_metadata", metadata))):
        raise UserError(f"{files[0]} holds no state dict that we know. Its keys are {list(content)[:10]}.")
    return from_weights(files[0], weights)


def _weights_of(state: Mapping[str, Any], metadata: Mapping[str, Any]) -> Weights:
    weights = {}
    for name, value in state.items():
        path = str(name).split(".")
        above = [".".join(path[:depth]) for depth in reversed(range(len(path)))]
        if path[-1] == EXTRA_STATE:
            with suppress(AttributeError, pickle.PicklingError):  # It holds an object, which came back inert.
                value = pack_extra_state(value)
        if isinstance(value, Tensor):
            weights[name] = StoredTensor.of(
                value, tuple(metadata.get(key, {}).get("version") for key in above)
            )
    return weights


def from_weights(path: Path, weights: Weights) -> StoredModel:
    if all(name.startswith("module.") for name in weights):  # Saved through DistributedDataParallel.
        weights = {name.removeprefix("module."): each for name, each in weights.items()}
    weights = dequantised(weights)
    return _original(path, _OnDemand(weights)) or StoredModel(path, {UNNAMED: weights})


def _original(path: Path, content: Mapping[str, Any]) -> StoredModel | None:
    def read_sibling(name: str) -> Mapping[str, Any]:
        file = path.parent / name
        found = load_torch_file(file) if file.is_file() and file.suffix != ".json" else read_json(file)
        return found if isinstance(found, Mapping) else {}

    file = ForeignFile(path.name, content, read_sibling)
    for kind in list(FORMATS.everything().values()):
        try:
            original = kind().read(file)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        if original:
            nets, ema = ({net: stored(each[net]) for net in each} for each in (original.nets, original.ema))
            config = {"task": original.task} if original.task else {}
            return StoredModel(
                path,
                nets,
                ema,
                config,
                predict_options=original.predict_options,
                assumed=original.assumed,
                is_base=original.is_base,
            )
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
