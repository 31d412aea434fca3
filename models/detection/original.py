"""The checkpoints of OpenTAD, and the VideoMAE weights that AdaTAD starts from."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ds_train.errors import UserError, first_few
from ds_train.formats import ForeignFile, Format, ImportedModel, renamed
from ds_train.registry import FORMATS

_NORMALISER = "rpn_head.loss_normalizer"
_BACKBONE = "backbone.backbone."
_MMACTION = {
    r"patch_embed\.projection\.": "patch_embed.",
    r"mlp\.layers\.0\.0\.": "mlp.0.",
    r"mlp\.layers\.1\.": "mlp.2.",
}
_OPENTAD = {r"^(module\.)+": "", r"^backbone\.model\.backbone\.": _BACKBONE, **_MMACTION}
_VIDEOMAE = {
    r"^(module\.|backbone\.|model\.|videomae\.)+": "",
    **_MMACTION,
    # Those of Hugging Face's transformers.
    r"^embeddings\.patch_embeddings\.projection\.": "patch_embed.",
    r"^encoder\.layer\.": "blocks.",
    r"\.attention\.attention\.": ".attn.",
    r"\.attn\.query\.bias": ".attn.q_bias",
    r"\.attn\.value\.bias": ".attn.v_bias",
    r"\.attention\.output\.dense\.": ".attn.proj.",
    r"\.intermediate\.dense\.": ".mlp.0.",
    r"\.output\.dense\.": ".mlp.2.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
}


@FORMATS.register_module()
class OpenTADCheckpoint(Format):
    def read(self, file: ForeignFile) -> ImportedModel | None:
        """A detector, or mmaction's VideoMAE as a detector's backbone. Anything else gives None."""
        keys = list(file.content)
        states = [file.content[key] for key in ("state_dict", "state_dict_ema") if key in keys] or [
            file.content
        ]
        if not all(isinstance(state, Mapping) for state in states):
            return None
        names = [str(name) for name in states[0]]
        if any(name.endswith(_NORMALISER) for name in names):
            live, *averages = map(_detector, states)
            for each in averages:  # The original's average of this integer drifts towards zero.
                each.pop(_NORMALISER, None)
            return ImportedModel({"detector": live}, {"detector": averages[0]} if averages else {})
        if {"backbone.blocks.0.attn.q_bias", "backbone.blocks.0.mlp.layers.1.weight"} <= set(names):
            weights = _used(renamed(states[0], _VIDEOMAE))
            return ImportedModel({"detector": {_BACKBONE + name: weights[name] for name in weights}})
        return None


def _used(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drop VideoMAE's final norm, which the original stores and never calls."""
    return {name: tensor for name, tensor in weights.items() if "fc_norm." not in name}


def _detector(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: each.float() if name == _NORMALISER else each
        for name, each in _used(renamed(state, _OPENTAD)).items()
    }


def video_weights(backbone: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For a backbone's `pretrain`. A tensor left random would go unnoticed, so that is an error."""
    weights = renamed(state, _VIDEOMAE)
    for start in [
        name.removesuffix("query.weight") for name in weights if name.endswith(".attn.query.weight")
    ]:
        parts = [weights.pop(f"{start}{part}.weight") for part in ("query", "key", "value")]
        weights[f"{start}qkv.weight"] = torch.cat(parts)
        weights.pop(f"{start}key.bias", None)  # It adds the same to all logits of a query.
    own = backbone.state_dict()
    needed = [name for name, _ in backbone.named_parameters() if not re.search("pos_embed|adapter", name)]
    if lacking := [name for name in needed if name not in weights]:
        raise UserError(f"the file lacks {first_few(lacking)}. Name the weights of a backbone of this size.")
    return {name: tensor for name, tensor in weights.items() if name in own}
