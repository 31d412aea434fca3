"""The tokenizer against outputs of the original implementation. DS_TRAIN_VECTORS names other cases."""

import pytest
import torch
from safetensors.torch import load_file

from ds_train.config.load import load_config
from ds_train.models.tokenizer import FSQTokenizer, VideoTokenizer, original
from ds_train.models.tokenizer.transformer import spatial_table, temporal_table
from tests.support.vectors import VECTORS, assert_matches, cases_of, count

CASES = cases_of("tokenizer")


def compute(folder, case, x):
    model = FSQTokenizer(**{name: value for name, value in case["model"].items() if name != "frame_size"})
    model.load_state_dict(original.translate_weights(load_file(folder / "weights.safetensors")))
    first, found = model.encoder.blocks[0], {}
    parts = {
        "block0_spatial": first.spatial,
        "block0_temporal": first.temporal,
        "block0_out": first,
        "enc_tokens": model.encoder.blocks,
        "dec_tokens": model.decoder.blocks,
    }
    for name, part in parts.items():
        part.register_forward_hook(lambda _, __, result, name=name: found.update({name: result}))
    first.register_forward_pre_hook(lambda _, inputs: found.update(entrance=inputs[0]))
    loss = VideoTokenizer(model).loss("tokenizer", {"video": (x.movedim(2, -1) + 1) * 127.5}, 0).value
    loss.backward()
    (recon, ids), width = model(x), case["model"]["embed_dim"]
    return found | {
        "pos_spatial": spatial_table(*ids.shape[2:], width, x.device)[None],
        "patch_tokens": found["entrance"] - temporal_table(x.shape[1], width, x.device),
        "latents": model.latents(x).flatten(2, 3),
        "quantized": model.quantizer.quantize(model.latents(x))[0].flatten(2, 3),
        "indices": model.encode(x).flatten(2),
        "recon": recon,
        "recon_from_indices": model.decode(ids),
        "loss": loss,
        "grad_patch_proj": model.encoder.embed.weight.grad[..., None, None],
    }


def test_there_is_a_case():
    assert CASES, f"no tokenizer case in {VECTORS}"


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_every_tensor_matches_the_original(folder):
    case, reference = CASES[folder], load_file(folder / "io.safetensors")
    ours = compute(folder, case, reference["x"])
    for name in case["tensors"].keys() - {"x"}:
        assert_matches(case, name, ours[name], reference[name])


@pytest.mark.parametrize("recipe", ["tinyworlds", "tinyworlds_muon"])
def test_the_recipes_have_the_published_parameter_count(recipe):
    model = load_config(f"tokenizer/{recipe}").task.build().model
    assert (count(model.decoder) + count(model.to_pixels), count(model)) == (69_400, 138_821)


def test_the_smoke_test_size_has_the_published_parameter_count():
    with torch.device("meta"):
        assert (
            count(FSQTokenizer(num_heads=4, hidden_dim=64, num_blocks=1, latent_dim=6, num_bins=2)) == 29_022
        )
