"""New runs from the files of Pi3, Robo3R and DINOv2."""

import pytest
import torch

import ds_train
from ds_train.config.component import build_task
from ds_train.config.load import load_config
from ds_train.data import read_frames
from ds_train.errors import UserError
from ds_train.optim.groups import parameter_groups
from ds_train.weights.warm_start import load_initial_weights
from tests.support.commands import command
from tests.support.scenes import IO, MODEL, WEIGHTS, pi3_file, robo3r_file
from tests.support.videos import BUNNY


def started(*paths, options=(), **sizes):
    """The published recipe, at the reference case's size."""
    model = [f"task.model.{key}={value}" for key, value in (MODEL | sizes).items()]
    config = load_config("reconstruction/robo3r", [*model, f"init_from={list(map(str, paths))}", *options])
    task = build_task(config.task)[0]
    load_initial_weights(task, config.init_from)
    return config, task.model.eval()


@torch.no_grad()
def assert_is_the_reference_model(model):
    for name, output in model(IO["imgs"], IO["robot_qpos"]).items():
        torch.testing.assert_close(output, IO[f"out.{name}"], atol=2e-4, rtol=1e-3)


def test_robo3r_laid_over_pi3_is_the_whole_model(tmp_path):
    files = pi3_file(tmp_path), robo3r_file(tmp_path)
    assert_is_the_reference_model(started(*files)[1])
    assert command("convert", *files, tmp_path / "export") == 0
    assert_is_the_reference_model(ds_train.load_model(tmp_path / "export"))


def test_pi3_laid_over_robo3r_is_refused(tmp_path, capsys):
    assert command("convert", robo3r_file(tmp_path), pi3_file(tmp_path), tmp_path / "export") == 2
    assert "pi3.pth is a base model" in capsys.readouterr().err and not (tmp_path / "export").exists()


def test_a_robo3r_with_its_own_encoder_may_hide_all_of_pi3(tmp_path):
    assert command("convert", pi3_file(tmp_path), robo3r_file(tmp_path, **WEIGHTS), tmp_path / "export") == 0
    assert_is_the_reference_model(ds_train.load_model(tmp_path / "export"))


def test_a_run_from_pi3_copies_the_point_head(tmp_path):
    _, model = started(pi3_file(tmp_path))
    assert model.point_head.proj.weight.equal(WEIGHTS["point_head.proj.weight"] + 0.01)
    outputs = model(IO["imgs"])
    assert all(
        outputs[f"{part}_point"].equal(outputs["local_points"]) for part in ("robot", "object", "table")
    )


def test_robo3r_alone_is_refused_for_its_missing_encoder(tmp_path, capsys):
    with pytest.raises(UserError, match=r"leaves the encoder's .* random. Put Pi3's file first"):
        started(robo3r_file(tmp_path))
    assert command("convert", robo3r_file(tmp_path), tmp_path / "export") == 2
    assert "encoder." in capsys.readouterr().err and not (tmp_path / "export").exists()


@pytest.mark.parametrize("count", [9, 6])
def test_a_state_encoder_that_the_original_left_at_zero_can_learn_again(tmp_path, count):
    dead = {name: 0 * tensor for name, tensor in WEIGHTS.items() if name.startswith("robot_qpos_encoder.fc")}
    del dead["robot_qpos_encoder.fc4.bias"]
    files = pi3_file(tmp_path), robo3r_file(tmp_path, **dead)
    assert command("convert", *files, tmp_path / "export") == 0
    stored = ds_train.load_model(tmp_path / "export").robot_qpos_encoder
    ours = started(
        *files, options=[f"init_from.1={{path: {files[1]}, skip_mismatched: True}}"], state_dim=count
    )[1].robot_qpos_encoder
    torch.testing.assert_close(ours(torch.rand(count)), stored(torch.rand(9)))
    for encoder, learns in [(stored, False), (ours, True)]:
        joints = torch.rand(2, encoder.fc1.in_features)
        optimizer = torch.optim.SGD(encoder.parameters(), lr=0.1)
        encoder(joints)[:, 0].diff().sum().backward()
        optimizer.step()
        assert bool(encoder(joints).diff(dim=0).any()) == learns


@pytest.mark.parametrize("frozen", [True, False])
def test_the_encoder_is_frozen_or_trains_at_a_tenth_of_the_rate(tmp_path, frozen):
    config, model = started(pi3_file(tmp_path), options=[f"optim.groups.0.frozen={frozen}"])
    groups = parameter_groups("model", model, config.optim)
    rates = {parameter: group["lr_mult"] for group in groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        assert rates.get(parameter) == (1 if not name.startswith("encoder.") else None if frozen else 0.1), (
            name
        )


@torch.no_grad()
def assert_same_patches(model, theirs, sizes):
    for size in sizes:
        images = (
            read_frames(BUNNY, [0, 90], size=size).movedim(-1, 1) / 255 - model.image_mean
        ) / model.image_std
        ours = model.encoder(images)
        expected = theirs.eval()(images).last_hidden_state[:, -ours.shape[1] :]
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_dinov2_small_gives_the_patch_features_of_transformers():
    from transformers import AutoModel

    options = [f"task.encoder_weights={(name := 'facebook/dinov2-small')}"]
    with pytest.raises(
        UserError, match="Set width=384, encoder_depth=12, encoder_registers=0, num_heads=6 in"
    ):
        started(options=options)
    _, model = started(options=options, width=384, encoder_depth=12, encoder_registers=0, num_heads=6)
    assert_same_patches(model, AutoModel.from_pretrained(name), [(224, 224), (126, 294), (518, 518)])


@pytest.mark.slow
def test_a_dinov2_with_registers_does_too_and_completes_robo3r(tmp_path):
    from transformers import Dinov2WithRegistersConfig, Dinov2WithRegistersModel

    sizes = dict(hidden_size=32, num_attention_heads=2, num_hidden_layers=2, image_size=518, patch_size=14)
    theirs = Dinov2WithRegistersModel(Dinov2WithRegistersConfig(**sizes))
    for parameter in theirs.parameters():
        parameter.data.normal_(std=0.2)
    theirs.save_pretrained(tmp_path / "dino")
    _, model = started(robo3r_file(tmp_path), options=[f"task.encoder_weights={tmp_path / 'dino'}"])
    assert_same_patches(model, theirs, [(42, 56), (476, 630)])
    assert model.scale_token.equal(WEIGHTS["scale_token"])
