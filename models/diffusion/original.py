"""Reads the checkpoints of buggyyang/RVD, and translates their tensor names.

They hold no config. The sizes are inferred from the tensors, and the loss and `pred_mode` from the file's
name.
"""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ds_train.errors import UserError
from ds_train.formats import ForeignFile, Format, ImportedModel, renamed
from ds_train.models.common.state_dicts import model_state
from ds_train.registry import FORMATS

# Regular expressions for the original's tensor names, and their replacements, are applied in this order.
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
    """A training checkpoint of the original project, or either of its state dicts, plain or EMA."""

    def read(self, file: ForeignFile) -> ImportedModel | None:
        content = file.content
        state = model_state(content)
        if not any("history_fn.downs." in str(name) for name in state):
            return None
        imported = ImportedModel({"diffusion": translate_weights(state)})
        if state is not content and isinstance(content.get("ema"), Mapping):
            imported.ema["diffusion"] = translate_weights(content["ema"])
        try:
            model = _model_arguments(imported.nets["diffusion"])
            model["timesteps"] = len(state["betas" if "betas" in list(state) else "module.betas"])
        except (IndexError, KeyError):
            raise UserError(
                "this RVD lacks some tensors of the resnet backbone. The ConvNeXt backbone is not supported."
            ) from None
        if not (in_name := re.search(r"-(noise|pred_true)-(l1|l2)-", file.name)):
            imported.assumed = "what its U-Net predicts, so the published pred_mode='noise' is assumed"
        model["pred_mode"], loss = in_name.groups() if in_name else ("noise", "l1")
        imported.task = {"type": "VideoDiffusion", "model": {"type": "RVD", **model}, "loss_type": loss}
        # The frame size is that of the published recipe with this many levels.
        imported.predict_options = {"size": 64 if len(model["dim_mults"]) <= 4 else 128}
        return imported


def _model_arguments(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Infer `RVD`'s sizes from a state dict that has our names."""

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


def translate_weights(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Translate the original's state dict to `RVD`'s."""
    weights = {}
    for name, tensor in renamed(state, _RENAMES).items():
        if "attention." in name:  # The original's 1x1 convolutions are linear layers here.
            tensor = tensor.flatten() if ".norm." in name or tensor.ndim == 1 else tensor.flatten(1)
        if "." in name:  # Names without a dot are the noise schedule, which is computed here.
            weights[name] = tensor
    return weights
