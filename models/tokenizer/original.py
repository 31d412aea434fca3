"""Reads the checkpoints of AlmondGod/tinyworlds' video tokenizer, and translates their tensor names."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ds_train.errors import UserError
from ds_train.formats import ForeignFile, Format, ImportedModel, renamed
from ds_train.models.common.state_dicts import model_state
from ds_train.registry import FORMATS

_DEFAULT_HEADS = 8
# Regular expressions for the original's tensor names, and their replacements, are applied in this order.
_RENAMES = {
    r"^(module\.|_orig_mod\.)+": "",
    r"\.transformer\.": ".",
    r"\.(patch_embed\.proj|latent_embed)\.": ".embed.",
    r"^encoder\.latent_head\.0": "latent_norm",
    r"^encoder\.latent_head\.1": "to_latent",
    r"^decoder\.frame_head\.": "",
    r"_attn\.": ".",
    r"\.q_proj\.": ".query.",
    r"\.k_proj\.": ".key.",
    r"\.(v_proj|w_g)\.": ".value.",  # Despite their names, the activation is on w_v.
    r"\.w_v\.": ".gate.",
    r"\.(out_proj|w_o)\.": ".out.",
    r"\.ffn\.": ".feed_forward.",
    r"\.rms\.": ".",
}


@FORMATS.register_module()
class TinyWorldsCheckpoint(Format):
    """A TinyWorlds checkpoint: a single file, or model_state_dict.pt with state.pt beside it."""

    def read(self, file: ForeignFile) -> ImportedModel | None:
        state = model_state(file.content)
        if not any("decoder.frame_head.to_pixels." in str(name) for name in state):
            return None
        imported = ImportedModel({"tokenizer": translate_weights(state)})
        config = (file.read_sibling("state.pt") if state is file.content else file.content).get("config")
        config = config if isinstance(config, Mapping) else {}
        try:
            arguments = _model_arguments(imported.nets["tokenizer"], state, config)
        except (KeyError, StopIteration):
            raise UserError("this TinyWorlds tokenizer lacks some of its tensors.") from None
        if config:  # The number of heads cannot be inferred from the weights, so the task needs the config.
            arguments["num_heads"] = config.get("num_heads", _DEFAULT_HEADS)
            imported.task = {"type": "VideoTokenizer", "model": {"type": "FSQTokenizer", **arguments}}
            imported.predict_options = {
                "size": config.get("frame_size", 128),
                "num_frames": config.get("context_length", 4),
            }
        return imported


def _model_arguments(
    weights: Mapping[str, Tensor], state: Mapping[str, Tensor], config: Mapping[str, Any]
) -> dict[str, Any]:
    """Infer `FSQTokenizer`'s arguments, other than `num_heads`, from the tensors and the stored config.

    `weights` has our names, and `state` has the original's. Its `basis` holds the powers of `num_bins`.
    """
    width, pixels = weights["encoder.embed.weight"].shape
    basis = state[next(name for name in state if name.endswith("quantizer.basis"))].tolist()
    gate_width = len(weights["encoder.blocks.0.feed_forward.gate.weight"])
    return {
        "patch_size": math.isqrt(pixels // 3),
        "embed_dim": width,
        "hidden_dim": config.get("hidden_dim", math.ceil(gate_width * 3 / 2)),
        "num_blocks": len({name.split(".")[2] for name in weights if name.startswith("encoder.blocks.")}),
        "latent_dim": len(basis),
        "num_bins": basis[1] if basis[1:] else config.get("num_bins", 4),
    }


def translate_weights(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Translate the original's state dict to `FSQTokenizer`'s, where convolutions are linear layers."""
    weights = renamed(state, _RENAMES)
    weights.pop("quantizer.basis", None)  # Our quantizer computes it.
    return {name: tensor.flatten(1) if tensor.ndim == 4 else tensor for name, tensor in weights.items()}
