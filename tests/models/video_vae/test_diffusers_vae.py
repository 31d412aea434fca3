"""diffusers' four video autoencoders at small sizes, with random weights."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import ds_train
from ds_train.config.component import build_task
from ds_train.config.load import load_config
from ds_train.data import probe, read_frames
from ds_train.data.index import open_recording
from ds_train.data.video_writer import write_video
from ds_train.errors import UserError
from ds_train.training.setup import set_up
from tests.support import plain as yardstick
from tests.support.commands import command, predict
from tests.support.jobs import lines, tensors, train, write_config
from tests.support.toys import STRICT_ZERO, gan
from tests.support.videos import BUNNY

pytestmark = pytest.mark.slow

LTX = dict(latent_channels=4, block_out_channels=[4] * 4, decoder_block_out_channels=[4] * 4, patch_size=2)
LTX |= dict(layers_per_block=[1] * 5, decoder_layers_per_block=[1] * 5)
STACK = dict(latent_channels=2, block_out_channels=[4] * 4, layers_per_block=1, norm_num_groups=2)
# With only 2 or 4 channels in each norm, Hunyuan and Wan turn a weight's last bit into 1e-4 of the gradient.
MODELS = {
    "AutoencoderKLWan": (dict(base_dim=8, z_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1), 4, 8),
    "AutoencoderKLCogVideoX": (STACK, 8, 8),
    "AutoencoderKLLTXVideo": (LTX, 8, 16),
    "AutoencoderKLHunyuanVideo": (STACK | dict(block_out_channels=[8] * 4, norm_num_groups=1), 4, 8),
}


def config_of(name, **changes):
    sizes, step, _ = MODELS[name]
    config = gan(train=dict(length=3))
    config["task"]["model"] = dict(type="DiffusersVAE", architecture=name, config=sizes | changes)
    config["data"] |= dict(train=dict(type="Noise", frames=1 + step, side=16), batch_size=2)
    config["engine"]["deepspeed"]["zero_optimization"] = STRICT_ZERO | dict(
        sub_group_size=20000, reduce_bucket_size=50000
    )
    return config


def their_loss(task, net, batch, step):
    """In diffusers' own calls, with the GAN step in its straightforward form."""
    vae, critic = task.nets["generator"], task.nets["discriminator"]
    x = batch["video"].permute(0, 4, 1, 2, 3).float() / 127.5 - 1
    posterior = vae.encode(x).latent_dist
    y = vae.decode(posterior.sample()).sample
    if net == "discriminator":
        return (F.relu(1 - critic(x)).mean() + F.relu(1 + critic(y.detach())).mean()) / 2
    error = (x - y).abs().sum() / x.shape[2]
    loss = error + 1e-6 * 0.5 * (posterior.mean**2 + posterior.var - 1 - posterior.logvar).sum()
    if step < task.disc_start:
        return loss
    adversarial = -critic(y).mean()
    norms = [torch.autograd.grad(term, y, retain_graph=True)[0].norm() for term in (error, adversarial)]
    return loss + task.disc_weight * norms[0] / (norms[1] + 1e-6) * adversarial


@pytest.mark.parametrize("name", MODELS)
def test_it_matches_a_plain_loop_and_diffusers_loads_its_export(tmp_path, monkeypatch, name):
    import diffusers

    monkeypatch.setattr(yardstick, "vae_loss", their_loss)
    config = config_of(name)
    plain = yardstick.train_plainly(config)
    for stage in (1 + list(MODELS).index(name) % 2, 3):
        options = f"engine.zero_stage={stage}", f"engine.activation_checkpointing={stage > 1}"
        train(config, run := tmp_path / str(stage), *options, ranks=2).ok()
        yardstick.assert_same_state(tensors(run), plain.state)

    export = tmp_path / "export"
    assert (
        command(
            "convert",
            run,
            export,
            "--no-ema",
            "--max-file-gb",
            3e-5 if "Wan" in name else 5,
        )
        == 0
    )
    theirs, ours = getattr(diffusers, name).from_pretrained(export), ds_train.load_model(export)
    video = torch.rand(1, 3, 9, 32, 32) * 2 - 1
    with torch.no_grad():
        outputs = [
            vae.decode(vae.encode(video).latent_dist.mean).sample
            for vae in (theirs, ours, plain.task.nets["generator"].eval())
        ]
    assert type(ours) is type(theirs) and outputs[0].equal(outputs[1])
    torch.testing.assert_close(outputs[0], outputs[2], rtol=0, atol=1e-3)


WAN_2_2 = dict(is_residual=True, patch_size=2, in_channels=12, out_channels=12, scale_factor_spatial=16)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in MODELS),
        ("AutoencoderKLLTXVideo", dict(timestep_conditioning=True)),
        ("AutoencoderKLWan", WAN_2_2),
    ],
)
def test_a_length_is_accepted_if_it_comes_back_whole_and_else_refused(run, name, changes):
    model = build_task(load_config(str(write_config(config_of(name, **changes), run))).task)[0].model
    step, side = MODELS[name][1], 16 if changes else MODELS[name][2]
    for frames in range(1, 26, step):
        model.check_size(frames, side, 2 * side)
        with torch.no_grad():
            output = model(video := torch.zeros(1, 3, frames, 2 * side, 3 * side))
        assert output.video.shape == video.shape
    with pytest.raises(
        UserError, match=rf"{name} takes clips of 1 \+ {step}k frames, and got 12. Use 9 or {9 + step}"
    ):
        model.check_size(12, side, side)
    with pytest.raises(UserError, match=f"multiples of {side}"):
        model.check_size(1, side + 4, side)


def test_a_pipelines_decoder_is_fine_tuned_and_the_run_outlives_its_source(run, tmp_path, capsys):
    from diffusers import AutoencoderKLWan

    (source := AutoencoderKLWan(**MODELS["AutoencoderKLWan"][0], latents_mean=[0.25, 0.5])).save_pretrained(
        tmp_path / "wan/vae"
    )
    (tmp_path / "wan/model_index.json").write_text("{}")
    with pytest.raises(UserError, match="is a pipeline of several models"):
        ds_train.load_model(tmp_path / "wan")
    assert ds_train.load_model(tmp_path / "wan/vae").decoder.conv_out.weight.equal(
        source.decoder.conv_out.weight
    )
    config = config_of("AutoencoderKLWan") | dict(evaluation=dict(previews=1))
    config["task"] |= dict(
        model=dict(type="DiffusersVAE", pretrained=str(tmp_path / "wan"), config=dict(dropout=0.1)),
        freeze_encoder=True,
    )
    config["data"]["val"] = dict(type="Noise", size=1)
    train(config, run, "engine.zero_stage=3", "engine.precision=bf16", ranks=2).ok()
    assert "val_ema/psnr" in lines(run)[-1] and any((run / "previews").iterdir())
    shutil.rmtree(tmp_path / "wan")

    export = tmp_path / "export"
    assert command("convert", run, export) == 0
    stored = json.loads((export / "config.json").read_text())
    assert (stored["latents_mean"], stored["dropout"]) == ([0.25, 0.5], 0.1)
    for key, tensor in AutoencoderKLWan.from_pretrained(export).state_dict().items():
        if key.startswith(("encoder.", "quant_conv.", "decoder.conv_out.")):
            assert tensor.equal(source.state_dict()[key]) != key.startswith("decoder."), key
    capsys.readouterr()
    assert command("eval", export, "--config", run / "config.json") == 0
    assert json.loads(capsys.readouterr().out)["val/psnr"] == pytest.approx(
        lines(run)[-1]["val_ema/psnr"], abs=0.05
    )


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in MODELS),
        ("AutoencoderKLWan", dict(dim_mult=[1, 1, 1], temperal_downsample=[False, True])),
    ],
)
def test_predict_takes_any_length_and_size_through_a_latent_file(run, tmp_path, name, changes):
    build_task(load_config(str(write_config(config_of(name, **changes), run))).task)[0].nets[
        "generator"
    ].save_pretrained(model := tmp_path / "vae")
    times = np.append(np.arange(11) ** 2 / 50, 2.2)
    write_video(clip := tmp_path / "clip.mp4", read_frames(BUNNY, range(11), size=(36, 50)), 5, times=times)
    for source, output in [
        (clip, "direct.mp4"),
        (clip, "z.safetensors"),
        (tmp_path / "z.safetensors", "via.mp4"),
    ]:
        assert predict(model, source, tmp_path / output, "tiling=True", "chunk_frames=3") == 0
    assert load_file(tmp_path / "z.safetensors")["latent"].isfinite().all()
    video = probe(tmp_path / "direct.mp4")
    assert (video.frames, video.height, video.width) == (11, 36, 50)
    assert open_recording(tmp_path / "direct.mp4").times() == pytest.approx(times[:-1])
    assert (tmp_path / "direct.mp4").read_bytes() == (tmp_path / "via.mp4").read_bytes()


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("task.model.config.base_dm=8", "Did you mean 'base_dim'"),
        ("data.train.num_frames=6", "data.train: .*Use 5 or 9"),
        ("task.chunk_frames=4", "is for WFVAE"),
        ("task.model={type: DiffusersVAE, pretrained: /no/folder}", "task.model: /no/folder does not exist"),
        (
            "task.model={type: DiffusersVAE, pretrained: facebook/dinov2-small}",
            "has no config.json of AutoencoderKLWan",
        ),
        ("task.model={type: DiffusersVAE}", "give `pretrained` alone"),
    ],
)
def test_a_mistake_is_named(option, words):
    with pytest.raises(UserError, match=words):
        set_up(load_config("video_vae/diffusers_tiny", [option]), cuda=False)
