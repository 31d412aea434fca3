"""Reads the checkpoints of Robo3R and Pi3, and DINOv2 models as Hugging Face's transformers stores them.

Robo3R extends Pi3, and both use DINOv2 as their image encoder.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ds_train.errors import UserError, first_few
from ds_train.formats import ForeignFile, Format, ImportedModel, renamed
from ds_train.models.common.state_dicts import join_qkv, model_state
from ds_train.models.reconstruction.networks.robo3r import Robo3R
from ds_train.registry import FORMATS

_IDENTIFYING_NAMES = {"decoder.0.attn.q_norm.weight", "point_head.proj.weight", "camera_head.fc_t.weight"}
"""A file that has all these tensors is a checkpoint of Pi3 or Robo3R."""
_UNUSED = ("conf_decoder.", "conf_head.", "encoder.mask_token")
"""Tensors whose names start so have no counterpart in our model."""
# Regular expressions for transformers' tensor names, and their replacements, are applied in this order.
_DINOV2_RENAMES = {
    r"^(dinov2(_with_registers)?|backbone)\.": "",
    r"^embeddings\.": "",
    r"^position_embeddings": "pos_embed",
    r"^patch_embeddings\.projection\.": "patch_embed.proj.",
    r"^encoder\.layer\.": "blocks.",
    r"\.attention\.attention\.": ".attn.",
    r"\.attention\.output\.dense\.": ".attn.proj.",
    r"\.layer_scale(\d)\.lambda1": r".ls\1.gamma",
    r"^layernorm\.": "norm.",
}
_DINOV2_HEADS = {384: 6, 768: 12, 1024: 16}
"""DINOv2's number of attention heads for each width. No tensor's shape reveals it."""


@FORMATS.register_module()
class Robo3RCheckpoint(Format):
    """A checkpoint of Pi3, which lacks Robo3R's new heads, or of Robo3R, which lacks the frozen encoder.

    Each gives the sizes of the layers that it holds. Pi3's is the base over which Robo3R's is loaded.
    """

    def read(self, file: ForeignFile) -> ImportedModel | None:
        state = model_state(file.content)
        names = {str(name).removeprefix("module."): name for name in state}
        if not names.keys() >= _IDENTIFYING_NAMES:
            return None
        weights = {name: state[stored] for name, stored in names.items() if not name.startswith(_UNUSED)}
        try:
            model = _trunk_sizes(weights) | _robot_sizes(weights)
            if "encoder.pos_embed" in weights:
                model |= _encoder_sizes({name.removeprefix("encoder."): weights[name] for name in weights})
        except KeyError as error:
            raise UserError(f"it looks like a file of Pi3 or Robo3R, but lacks {error}.") from None
        task = {"type": "Reconstruction", "model": {"type": "Robo3R", **model}}
        return ImportedModel({"model": weights}, task=task, is_base="scale_token" not in weights)


def _count_layers(weights: Mapping[str, Tensor], pattern: str) -> int:
    """Count the distinct values that the pattern's group takes in the tensors' names."""
    return len({found[1] for name in weights if (found := re.match(pattern, name))})


def _trunk_sizes(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    hidden, width = weights["decoder.0.mlp.fc1.weight"].shape
    return {
        "width": width,
        "num_heads": width // len(weights["decoder.0.attn.q_norm.weight"]),
        "trunk_depth": _count_layers(weights, r"decoder\.(\d+)\."),
        "branch_depth": _count_layers(weights, r"point_decoder\.blocks\.(\d+)\."),
        "camera_width": weights["camera_head.fc_t.weight"].shape[1],
        "patch_size": round((len(weights["point_head.proj.weight"]) / 3) ** 0.5),
        "trunk_registers": weights["register_token"].shape[2],
        "mlp_ratio": hidden / width,
    }


def _robot_sizes(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Infer the arguments for the layers that Robo3R adds to Pi3. A Pi3 file gives none."""
    if "scale_token" not in weights:
        return {}
    layers = range(1, 1 + _count_layers(weights, r"robot_qpos_encoder\.fc(\d+)\."))
    inputs = [weights[f"robot_qpos_encoder.fc{number}.weight"].shape[1] for number in layers]
    return ({"state_dim": inputs[0], "state_hidden": inputs[1:]} if inputs else {}) | {
        "fuse_robot_state": bool(inputs),
        "num_keypoints": len(weights.get("robot_keypoint_spatial_softmax.beta", ())),
        "part_masks": "robot_mask_head.proj.weight" in weights,
    }


def _encoder_sizes(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    width, _, patch_size, _ = weights["patch_embed.proj.weight"].shape
    return {
        "width": width,
        "patch_size": patch_size,
        "encoder_depth": _count_layers(weights, r"blocks\.(\d+)\."),
        "encoder_image_size": round((weights["pos_embed"].shape[1] - 1) ** 0.5) * patch_size,
        "encoder_registers": weights["register_tokens"].shape[1] if "register_tokens" in weights else 0,
        "mlp_ratio": len(weights["blocks.0.mlp.fc1.weight"]) / width,
    }


def dinov2_weights(model: Robo3R, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Translate a DINOv2 state dict for `model`'s encoder, or raise `UserError` if any size differs."""
    weights = renamed(state, _DINOV2_RENAMES)
    expected = model.encoder.state_dict()
    try:
        join_qkv(weights)
        theirs, ours = _encoder_sizes(weights), _encoder_sizes(expected) | {"num_heads": model.num_heads}
    except KeyError as error:
        raise UserError(f"it lacks {error}. Name a small, base or large DINOv2 model.") from None
    theirs["num_heads"] = _DINOV2_HEADS.get(theirs["width"], model.num_heads)
    if changes := [f"{key}={theirs[key]:g}" for key in theirs if theirs[key] != ours[key]]:
        raise UserError(f"this model has other sizes. Set {', '.join(changes)} in task.model.")
    if missing := [name for name in expected if name not in weights]:
        raise UserError(f"it lacks {first_few(missing)}. Name a small, base or large DINOv2 model.")
    return {name: weights[name] for name in expected}
