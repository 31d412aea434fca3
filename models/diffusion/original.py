"""The checkpoints of buggyyang/RVD, translated to ours. They hold no config, but their names tell some."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ds_train.errors import UserError
from ds_train.formats import ForeignFile, Format, ImportedModel, renamed
from ds_train.registry import FORMATS

_MEMORY = r"^(history_fn|transform_fn)\.downs\.(\d+)"
_RENAMES = {
    r"^module\.": "",
    rf"{_MEMORY}\.0\.": r"\1.memory.blocks.\2.",
    rf"{_MEMORY}\.1\.conv_gates\.0\.": r"\1.memory.grus.\2.gates.",
    rf"{_MEMORY}\.1\.conv_cans\.0\.": r"\1.memory.grus.\2.candidate.",
    rf"{_MEMORY}\.2\.conv\.": r"\1.memory.downs.\2.",
    r"^transform_fn\.ups\.(\d+)\.0\.": r"transform_fn.blocks.\1.",
    r"\.(downs|ups)\.(\d+)\.\d\.conv\.": r".\1.\2.",
    r"\.downs(\.\d+\.\d\.)": r".falling\1",
    r"\.ups(\.\d+\.\d\.)": r".rising\1",
    r"(ing\.\d+)\.0\.": r"\1.first.",
    r"(ing\.\d+)\.1\.": r"\1.second.",
    r"(ing\.\d+)\.2\.": r"\1.attention.",
    r"\.mid_attn\.": ".middle_attention.",
    r"\.mid_block1\.": ".middle_first.",
    r"\.mid_block2\.": ".middle_second.",
    r"\.time_mlp\.1\.": ".embedding.layers.0.",
    r"\.time_mlp\.3\.": ".embedding.layers.2.",
    r"\.final_conv\.": ".head.",
    r"\.block1\.": ".first.",
    r"\.block2\.": ".second.",
    r"\.block\.0\.": ".conv.",
    r"\.block\.1\.": ".norm.",
    r"\.mlp\.1\.": ".step.",
    r"\.res_conv\.": ".shortcut.",
    r"\.fn\.fn\.to_": ".",
    r"\.fn\.norm\.g$": ".norm.weight",
    r"\.fn\.norm\.b$": ".norm.bias",
    r"\.mu\.": ".out.",
    r"^denoise_fn\.": "unet.",
    r"^history_fn\.memory\.": "context.",
    r"^transform_fn\.": "predictor.",
}


@FORMATS.register_module()
class RVDCheckpoint(Format):
    def read(self, file: ForeignFile) -> ImportedModel | None:
        """Their training file, or one of its two state dicts. Anything else gives None."""
        content = file.content
        state = content["model"] if "model" in list(content) else content
        if not isinstance(state, Mapping) or not any("history_fn.downs." in str(name) for name in state):
            return None
        original = ImportedModel({"diffusion": translated(state)})
        if state is not content and isinstance(content.get("ema"), Mapping):
            original.ema["diffusion"] = translated(content["ema"])
        try:
            model = _sizes(original.nets["diffusion"])
            model["timesteps"] = len(state["betas" if "betas" in list(state) else "module.betas"])
        except (IndexError, KeyError):
            raise UserError(
                "this RVD lacks some tensors of the resnet backbone. The ConvNeXt backbone is not supported."
            ) from None
        if not (named := re.search(r"-(noise|pred_true)-(l1|l2)-", file.name)):
            original.assumed = "what its U-Net predicts, so the published pred_mode='noise' is assumed"
        model["pred_mode"], loss = named.groups() if named else ("noise", "l1")
        original.task = {"type": "VideoDiffusion", "model": {"type": "RVD", **model}, "loss_type": loss}
        original.predict_options = {
            "size": 64 if len(model["dim_mults"]) <= 4 else 128
        }  # As in the published recipes.
        return original


def _sizes(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    def widths(blocks: str) -> list[int]:
        names = (f"{blocks.format(level)}.first.conv.weight" for level in itertools.count())
        return [len(weights[name]) for name in itertools.takewhile(weights.__contains__, names)]

    unet, context = widths("unet.falling.{}.first"), widths("context.blocks.{}")
    predictor = widths("predictor.memory.blocks.{}")
    return {
        "channels": len(weights["unet.head.1.weight"]),
        "dim": unet[0],
        "dim_mults": [width // unet[0] for width in unet],
        "context_dim_factor": context[0] // unet[0],
        "transform_dim_factor": predictor[0] // unet[0] if predictor else 1,
        "transform_dim_mults": [width // predictor[0] for width in predictor] or None,
    }


def translated(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    weights = {}
    for name, tensor in renamed(state, _RENAMES).items():
        if "attention." in name:  # Their 1x1 convolutions are linear layers here.
            tensor = tensor.flatten() if ".norm." in name or tensor.ndim == 1 else tensor.flatten(1)
        if "." in name:  # The rest is the noise schedule, which is computed here.
            weights[name] = tensor
    return weights
