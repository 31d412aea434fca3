"""The video autoencoders of Hugging Face's diffusers: how a config names one, and how its files look."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, Literal, get_args
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from ds_train.errors import UserError, first_few, joined_with_or, suggest
from ds_train.formats import ExportLayout, ForeignFile, Format, ImportedModel
from ds_train.registry import FORMATS, MODELS
from ds_train.storage.hub import fetch
from ds_train.storage.json_text import parse_json_object
from ds_train.task import Pretrained

Architecture = Literal[
    "AutoencoderKLWan", "AutoencoderKLCogVideoX", "AutoencoderKLLTXVideo", "AutoencoderKLHunyuanVideo"
]
TYPE = "DiffusersVAE"
CLASS = "_class_name"
"""A `config` that has this key is a whole one, as diffusers stores it."""
_PRETRAINED: WeakKeyDictionary[nn.Module, str | None] = WeakKeyDictionary()
"""The `pretrained` argument of each model that `diffusers_vae` has built."""


@MODELS.register_module(name=TYPE)
def diffusers_vae(
    pretrained: str | None = None,
    architecture: Architecture | None = None,
    config: dict[str, Any] | None = None,
) -> nn.Module:
    """diffusers' own module, so tensors keep their names and `load_model` returns what its users know."""
    if architecture is None:
        raise UserError("give `pretrained` alone, or `architecture` with its `config`.")
    kind, arguments = (
        _class(architecture),
        {key: value for key, value in (config or {}).items() if key != CLASS},
    )
    for key in arguments.keys() - (known := inspect.signature(kind).parameters.keys()):
        raise UserError(f"config.{key}: {architecture} has no such argument. {suggest(key, known)}")
    try:
        model = kind(**arguments)
    except (IndexError, TypeError) as error:
        raise UserError(
            f"{architecture} cannot be built from this config: {error}. Are its lists equally long?"
        ) from None
    for module in model.modules():
        if re.search("Res(net|idual)Block", type(module).__name__):
            module.checkpointable = True
    _PRETRAINED[model] = pretrained
    return model


def _complete(arguments: dict[str, Any]) -> dict[str, Any]:
    """The architecture goes into the run's config, whose checkpoints then open without the source."""
    if (source := arguments["pretrained"]) is None or CLASS in (changes := arguments["config"] or {}):
        return arguments
    for name in (source, f"{source.rstrip('/')}/vae"):  # A pipeline keeps it in a subfolder.
        path = fetch(name, ["*.json"])
        if (file := path / "config.json" if path.is_dir() else path).is_file():
            try:
                found = _arguments(parse_json_object(file.read_bytes()))
            except ValueError as error:
                raise UserError(
                    f"{file} is no JSON config: {error}. Name the folder that holds one."
                ) from None
            if found:
                found["config"] |= changes
                return arguments | found | {"pretrained": name if path.is_dir() else None}
        if not (path / "model_index.json").exists():
            break
    raise UserError(f"{source} has no config.json of {joined_with_or(get_args(Architecture))}.")


diffusers_vae.complete_arguments = _complete


def _class(architecture: str) -> Any:
    try:
        import diffusers
    except ImportError:
        raise UserError(f"{architecture} needs diffusers. Install it: pip install diffusers") from None
    return getattr(diffusers, architecture)


def _arguments(stored: Mapping[str, Any]) -> dict[str, Any] | None:
    """As diffusers does, it passes over keys that the class no longer has."""
    if (architecture := stored.get(CLASS, "")) not in get_args(Architecture):
        return None
    known = inspect.signature(_class(architecture)).parameters
    return {
        "architecture": architecture,
        "config": {key: stored[key] for key in stored if key in (CLASS, *known)},
    }


@FORMATS.register_module()
class DiffusersFolder(Format):
    def read(self, file: ForeignFile) -> ImportedModel | None:
        if not any(str(name).startswith("decoder.") for name in file.content):
            return None
        if not (arguments := _arguments(file.read_sibling("config.json"))):
            return None
        return ImportedModel(
            {"generator": dict(file.content)}, task={"type": "VideoVAE", "model": {"type": TYPE, **arguments}}
        )

    def export_layout(self, task: Mapping[str, Any], net: str) -> ExportLayout | None:
        model = task.get("model")
        if net != "generator" or not isinstance(model, Mapping) or model.get("type") != TYPE:
            return None
        config = {CLASS: model["architecture"], **(model.get("config") or {})}
        return ExportLayout(config, weights_stem="diffusion_pytorch_model")


def is_diffusers_vae(model: nn.Module) -> bool:
    return model in _PRETRAINED


def pretrained_parts(model: nn.Module) -> list[Pretrained]:
    """Return the weights that the config's `pretrained` names for this model, if it names any."""

    def checked(weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if lacking := [name for name in model.state_dict() if name not in weights]:
            raise UserError(f"it lacks {first_few(lacking)}. Does `config` change the architecture?")
        return weights

    source = _PRETRAINED.get(model)
    return [Pretrained("task.model.pretrained", source, model, checked)] if source is not None else []
