"""Reads the checkpoints of PKU-YuanGroup/WF-VAE, and translates their config fields and tensor names."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ds_train.errors import UserError
from ds_train.formats import ForeignFile, Format, ImportedModel, renamed
from ds_train.registry import FORMATS

# The original's config names the blocks of each level. A level resamples either space and time, or space.
_BLOCKS_3D = {
    "dowmsample_block": "Spatial2xTime2x3DDownsample",  # The misspelling is theirs.
    "downsample_wavelet": "HaarWaveletTransform3D",
    "upsample_block": "Spatial2xTime2x3DUpsample",
    "upsample_wavelet": "InverseHaarWaveletTransform3D",
}
_BLOCKS_2D = {
    "dowmsample_block": "Downsample",
    "downsample_wavelet": "HaarWaveletTransform2D",
    "upsample_block": "Upsample",
    "upsample_wavelet": "InverseHaarWaveletTransform2D",
}
# Regular expressions for the original's tensor names, and their replacements, are applied in this order.
_RENAMES = {
    r"^module\.": "",
    r"\.connect_l1\.": ".flow2.",
    r"\.connect_l2\.": ".flow3.",
    r"^decoder\.layer\.": "decoder.tail.",
    r"\.nin_shortcut\.": ".shortcut.",
    r"\.q\.": ".query.",
    r"\.k\.": ".key.",
    r"\.v\.": ".value.",
    r"\.proj_out\.": ".out.",
    # The original wraps convolutions and layer norms in a further module, and strided convolutions in two.
    r"(\.(?:conv\w*|norm\w*|shortcut|query|key|value|out))\.(?:conv|norm)\.": r"\1.",
    r"(\.down\d\.\d+)\.conv\.": r"\1.",
}


@FORMATS.register_module()
class WFVAECheckpoint(Format):
    """A training checkpoint of the original project, or the state dict of its exported model."""

    def read(self, file: ForeignFile) -> ImportedModel | None:
        content = file.content
        state = content["state_dict"] if "state_dict" in list(content) else {}
        generator = state.get("gen_model", content) if isinstance(state, Mapping) else {}
        if not any("encoder.wavelet_transform_in." in str(name) for name in generator):
            return None
        imported = ImportedModel({"generator": generator_weights(generator)})
        if "latent_dim" in (config := file.read_sibling("config.json")):
            imported.task = {"type": "VideoVAE", "model": {"type": "WFVAE", **model_arguments(config)}}
        if generator is not content and content.get("ema_state_dict"):
            imported.ema["generator"] = generator_weights(content["ema_state_dict"])
        if discriminator := discriminator_weights(state.get("dics_model", {})):  # The misspelling is theirs.
            imported.nets["discriminator"] = discriminator
            if imported.task:
                depth = sum(name.endswith(".running_mean") for name in discriminator)
                width = len(discriminator["layers.0.weight"])
                imported.task["discriminator"] = dict(type="PatchDiscriminator3D", width=width, depth=depth)
        return imported


def model_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the original's config.json to `WFVAE`'s arguments."""
    fields = {name: value for name, value in config.items() if not name.startswith("_")}
    level1 = {part: fields.pop(f"l1_{part}", default) for part, default in _BLOCKS_2D.items()}
    level2 = {part: fields.pop(f"l2_{part}", default) for part, default in _BLOCKS_3D.items()}
    attention = fields.pop("attention_type", "AttnBlock3DFix")
    if level1 not in (_BLOCKS_2D, _BLOCKS_3D) or level2 != _BLOCKS_3D or attention != "AttnBlock3DFix":
        raise UserError("this WF-VAE has resampling or attention blocks that no released model uses.")
    # The released config has four placeholder values in `scale` and in `shift`, whatever `latent_dim` is.
    if set(fields.get("scale", [0.18215])) == {0.18215} and not any(fields.get("shift", [])):
        fields.pop("scale", None)
        fields.pop("shift", None)
    return fields | {"temporal_compression": 8 if level1 == _BLOCKS_3D else 4}


def generator_weights(original: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Translate the original's state dict to `WFVAE`'s, where 1x1x1 convolutions are linear layers."""
    return {
        name: tensor.flatten(1) if tensor.shape[2:] == (1, 1, 1) else tensor
        for name, tensor in renamed(original, _RENAMES).items()
        if "wavelet_transform" not in name  # Those are the Haar filters, which are constants here.
    }


def discriminator_weights(original: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Pick the discriminator out of the original's state dict, under `PatchDiscriminator3D`'s names."""
    prefix = "discriminator.main."
    return {
        f"layers.{name.removeprefix(prefix)}": original[name] for name in original if name.startswith(prefix)
    }
