"""The config fields and tensor names of PKU-YuanGroup/WF-VAE, translated to ours."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ds_train.errors import UserError
from ds_train.formats import ForeignFile, Format, ImportedModel, renamed
from ds_train.registry import FORMATS

_LEVEL_2 = {
    "dowmsample_block": "Spatial2xTime2x3DDownsample",  # The misspelling is theirs.
    "downsample_wavelet": "HaarWaveletTransform3D",
    "upsample_block": "Spatial2xTime2x3DUpsample",
    "upsample_wavelet": "InverseHaarWaveletTransform3D",
}
_LEVEL_1 = dict(
    zip(
        _LEVEL_2,
        ["Downsample", "HaarWaveletTransform2D", "Upsample", "InverseHaarWaveletTransform2D"],
        strict=True,
    )
)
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
    # They wrap convolutions and layer norms in a further module, and strided convolutions in one more.
    r"(\.(?:conv\w*|norm\w*|shortcut|query|key|value|out))\.(?:conv|norm)\.": r"\1.",
    r"(\.down\d\.\d+)\.conv\.": r"\1.",
}


@FORMATS.register_module()
class WFVAECheckpoint(Format):
    def read(self, file: ForeignFile) -> ImportedModel | None:
        """Their training file, or the state dict of their exported model. Anything else gives None."""
        content = file.content
        state = content["state_dict"] if "state_dict" in list(content) else {}
        generator = state.get("gen_model", content) if isinstance(state, Mapping) else {}
        if not any("encoder.wavelet_transform_in." in str(name) for name in generator):
            return None
        original = ImportedModel({"generator": generator_weights(generator)})
        if "latent_dim" in (config := file.read_sibling("config.json")):
            original.task = {"type": "VideoVAE", "model": {"type": "WFVAE", **model_arguments(config)}}
        if generator is not content and content.get("ema_state_dict"):
            original.ema["generator"] = generator_weights(content["ema_state_dict"])
        if critic := discriminator_weights(state.get("dics_model", {})):  # The misspelling is theirs.
            original.nets["discriminator"] = critic
            if original.task:
                depth = sum(name.endswith(".running_mean") for name in critic)
                width = len(critic["layers.0.weight"])
                original.task["discriminator"] = {
                    "type": "PatchDiscriminator3D",
                    "width": width,
                    "depth": depth,
                }
        return original


def model_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """`WFVAE`'s arguments, from the original's config.json."""
    fields = {name: value for name, value in config.items() if not name.startswith("_")}
    level1 = {part: fields.pop(f"l1_{part}", default) for part, default in _LEVEL_1.items()}
    level2 = {part: fields.pop(f"l2_{part}", default) for part, default in _LEVEL_2.items()}
    attention = fields.pop("attention_type", "AttnBlock3DFix")
    if level1 not in (_LEVEL_1, _LEVEL_2) or level2 != _LEVEL_2 or attention != "AttnBlock3DFix":
        raise UserError("this WF-VAE has resampling or attention blocks that no released model uses.")
    # The released config holds four placeholders in each, whatever the number of latent channels.
    if set(fields.get("scale", [0.18215])) == {0.18215} and not any(fields.get("shift", [])):
        fields = {name: value for name, value in fields.items() if name not in ("scale", "shift")}
    return fields | {"temporal_compression": 8 if level1 == _LEVEL_2 else 4}


def generator_weights(original: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.flatten(1) if tensor.shape[2:] == (1, 1, 1) else tensor
        for name, tensor in renamed(original, _RENAMES).items()
        if "wavelet_transform" not in name  # Those are the Haar taps, which are constants here.
    }


def discriminator_weights(original: Mapping[str, Tensor]) -> dict[str, Tensor]:
    prefix = "discriminator.main."
    return {
        f"layers.{name.removeprefix(prefix)}": original[name] for name in original if name.startswith(prefix)
    }
