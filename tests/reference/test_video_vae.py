"""The video VAE against outputs of the original implementation. DS_TRAIN_VECTORS names other cases."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from ds_train.models.video_vae import WFVAE, PatchDiscriminator3D, VideoVAE, original
from ds_train.models.video_vae.haar import haar_3d
from tests.support.vectors import VECTORS, assert_matches, cases_of, count

CASES = cases_of("wfvae")
INPUTS = ("x", "eps")


class SquaredDistance(nn.Module):
    def forward(self, first, second):
        return (first - second).square().mean(dim=(1, 2, 3))


def build_task(folder, case, perceptual=None):
    model = WFVAE(**original.model_arguments(case["model"]))
    model.load_state_dict(original.generator_weights(load_file(folder / "weights.safetensors")))
    critic = PatchDiscriminator3D(width=case["discriminator"]["ndf"], depth=case["discriminator"]["n_layers"])
    critic.load_state_dict(original.discriminator_weights(load_file(folder / "discriminator.safetensors")))
    loss = dict(case["loss"])
    return VideoVAE(
        model.eval(),
        critic.eval().requires_grad_(False),
        perceptual,
        perceptual_weight=case["standin_perceptual_weight"],
        logvar=loss.pop("logvar_init"),
        pixel_loss=loss.pop("loss_type"),
        **loss,
    )


def compute(folder, case, x, eps):
    task = build_task(folder, case)
    model, critic, adversarial = task.model, task.nets["discriminator"], task.disc_start <= 0
    inner = {"enc_w1": haar_3d(x.movedim(1, -1))}
    parts = {
        "enc_down1": model.encoder.down1,
        "enc_down2": model.encoder.down2,
        "enc_mid": model.encoder.mid,
        "dec_mid": model.decoder.mid,
        "dec_up2": model.decoder.up2,
    }
    for name, part in parts.items():
        part.register_forward_hook(
            lambda _, __, result, name=name: inner.setdefault(name, result) is None or None
        )
    output = model(x, eps)
    inner["enc_w2"], inner["enc_w3"] = output.bands
    inner["dec_w2"], inner["dec_w3"] = output.predicted_bands
    loss = task.generator_loss(x, output, adversarial)
    loss.value.backward()
    standin = build_task(folder, case, SquaredDistance()).generator_loss(x, output, adversarial)
    image_mean = model.encode(x[:, :, :1]).mean
    return {name: tensor.movedim(-1, 1) for name, tensor in inner.items()} | {
        "mean": output.posterior.mean,
        "logvar": output.posterior.logvar,
        "z": output.latent,
        "recon": output.video,
        "recon_mode": model.decode(output.posterior.mean),
        "image_mean": image_mean,
        "image_recon": model.decode(image_mean),
        "logits_real": critic(x),
        "logits_fake": critic(output.video),
        "loss_nll": loss.terms["reconstruction"],
        "loss_kl": loss.terms["kl"],
        "loss_wavelet": loss.terms["wavelet"],
        "loss_adv": task.generator_loss(x, output, adversarial=True).terms["adversarial"],
        "adaptive_weight": loss.terms.get("adaptive_weight", torch.tensor(0.0)),
        "loss_total": loss.value,
        "grad_last_layer": model.decoder.conv_out.weight.grad,
        "loss_nll_standin": standin.terms["reconstruction"],
        "adaptive_weight_standin": standin.terms.get("adaptive_weight", torch.tensor(0.0)),
        "loss_total_standin": standin.value,
        "loss_disc": task.discriminator_loss(x, output.video).value,
    }


def test_there_is_a_case():
    assert CASES, f"no wfvae case in {VECTORS}"


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_every_tensor_matches_the_original(folder):
    case, reference = CASES[folder], load_file(folder / "io.safetensors")
    ours = compute(folder, case, *(reference[name] for name in INPUTS))
    for name in case["tensors"]:
        if name not in INPUTS:
            assert_matches(case, name, ours[name], reference[name])


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
@torch.no_grad()
def test_chunks_match_the_original(folder):
    case, reference = CASES[folder], load_file(folder / "io.safetensors")
    model = build_task(folder, case).model
    if not model.can_chunk:
        pytest.skip("group norm cannot run in chunks")
    for frames in (model.temporal_compression, 2 * model.temporal_compression):
        assert_matches(case, "mean", model.encode(reference["x"], frames).mean, reference["mean"])
        assert_matches(case, "recon_mode", model.decode(reference["mean"], frames), reference["recon_mode"])


@pytest.mark.parametrize(
    ("width", "latent", "encoder", "total"),
    [
        (128, 4, 38_157_576, 146_496_708),
        (160, 4, 58_883_912, 223_252_388),
        (192, 4, 84_089_224, 316_334_724),
        (192, 16, 84_586_912, 317_081_244),
    ],
)
def test_published_sizes_have_the_published_parameter_counts(width, latent, encoder, total):
    with torch.device("meta"):
        model = WFVAE(latent, width, encoder_energy_flow_hidden_size=128, norm_type="layernorm")
    assert (count(model.encoder), count(model)) == (encoder, total)


def test_discriminator_has_the_published_size():
    with torch.device("meta"):
        critic = PatchDiscriminator3D()
        assert critic(torch.empty(1, 3, 25, 256, 256)).shape == (1, 1, 7, 16, 16)
    assert count(critic) == 11_744_641
