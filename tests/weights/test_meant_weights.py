"""Resuming, predicting and exporting give the weights that the user means."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import ds_train
from ds_train.checkpoint.manifest import read_manifest
from tests.support.commands import command, predict
from tests.support.jobs import Job, checkpoints, lines, of_kind, quick, run_main, tensors, train, write_config
from tests.support.toys import regression

NAMES = "teacher", "student", "refiner", "start", "other"


def distilling(files, **task):
    student = dict(type="Student", pretrained=str(files / "student.safetensors"))
    return dict(
        custom_imports=["tests.support.toys", "tests.support.distilling"],
        task=dict(type="Distilling", student=student, refiner=dict(type="Student"), reference=True)
        | {
            key: str(files / f"{name}.safetensors")
            for key, name in dict(teacher="teacher", refiner_start="refiner").items()
        }
        | task,
        data=dict(train=dict(type="Points"), val=dict(type="Points", size=3), batch_size=2, num_workers=0),
        optim=dict(type="SGD", lr=0.1),
        engine=dict(precision="fp32"),
        init_from=dict(path=str(files / "start.safetensors"), nets=["student"]),
        train=dict(length=4),
        logging=dict(count_flops=False),
        seed=5,
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    torch.manual_seed(0)
    for name in NAMES:
        # Multiples of 1/256 add up exactly, in any order.
        weights = {key: (value * 256).round() / 256 for key, value in nn.Linear(7, 3).state_dict().items()}
        save_file(weights, folder / f"{name}.safetensors")
    return folder


@pytest.fixture(scope="module")
def halfway(files, tmp_path_factory):
    run = tmp_path_factory.mktemp("halfway") / "run"
    train(distilling(files), run, "train.stop_at=2").ok()
    return run


@pytest.fixture
def go_on(files, halfway, run):
    shutil.copytree(halfway, run)
    return lambda *options: train(distilling(files), run, *options)


def output_of(weights):
    return pytest.approx((weights["weight"].sum(1) + weights["bias"]).tolist())


def weights_of(run, net):
    return {name: tensors(run)[f"{net}/weights/{name}"] for name in ("weight", "bias")}


def test_helpers_are_the_same_after_a_resume_and_in_eval(go_on, files, run, tmp_path, capsys):
    train(distilling(files), tmp_path / "undisturbed").ok()
    go_on().ok()
    torch.testing.assert_close(tensors(run), tensors(tmp_path / "undisturbed"), rtol=0, atol=0)
    assert command("eval", run, "--config", run.with_suffix(".json")) == 0
    assert json.loads(capsys.readouterr().out)["val/error"] == pytest.approx(lines(run)[-1]["val/error"])


def test_predict_has_every_network_and_helper_or_names_the_one_that_it_lacks(
    files, halfway, tmp_path, capsys
):
    import tests.support.distilling  # noqa: F401

    output, source = tmp_path / "out.json", files / "other.safetensors"
    assert predict(halfway, source, output, "using=student+refiner+teacher+reference+projection") == 0
    outputs = json.loads(output.read_text())
    assert outputs["student"] == output_of(weights_of(halfway, "student"))
    assert outputs["refiner"] == output_of(weights_of(halfway, "refiner"))
    assert outputs["teacher"] == output_of(load_file(files / "teacher.safetensors"))
    assert outputs["reference"] == output_of(load_file(files / "start.safetensors"))

    assert command("convert", halfway, export := tmp_path / "export") == 0
    assert predict(export, source, output, "using=student+teacher+projection") == 0
    assert json.loads(output.read_text()).items() <= outputs.items()
    for name in ("refiner", "reference"):
        assert predict(export, source, output, f"using={name}") == 2
        assert f" {name}" in capsys.readouterr().err


@pytest.mark.slow
def test_a_reset_network_starts_from_its_pretrained_weights_again(go_on, files, run):
    go_on("resume.reset_nets=[student,refiner]", "optim.lr=0").ok()
    assert [weights_of(run, net)["weight"].tolist() for net in ("student", "refiner")] == [
        load_file(files / f"{name}.safetensors")["weight"].tolist() for name in ("start", "refiner")
    ]


def without_fingerprints(run):
    manifest = read_manifest(path := checkpoints(run)[-1])
    manifest.origin = None
    (path / "manifest.json").write_bytes(manifest.to_bytes())


@pytest.mark.parametrize("has_fingerprints", [True, False])
@pytest.mark.parametrize("key", ["student.pretrained", "refiner_start", "own_start"])
def test_other_pretrained_weights_are_refused_and_moved_ones_are_not(
    files, halfway, run, tmp_path, capsys, monkeypatch, key, has_fingerprints
):
    monkeypatch.setattr("ds_train.commands.check.command.try_job", lambda *_: None)
    shutil.copytree(halfway, run)
    if not has_fingerprints:
        without_fingerprints(run)
    check = "check", write_config(distilling(files), run), "--work-dir", run, "--cfg-options"
    assert command(*check, f"task.{key}={files}/other.safetensors") == 2
    assert "other.safetensors" in (err := capsys.readouterr().err) and "resume.reset_nets" in err
    same = files / ("refiner.safetensors" if key == "refiner_start" else "student.safetensors")
    assert command(*check, f"task.{key}={shutil.copy(same, tmp_path)}", "task.kind=abs") == 0
    assert "the weights of student, refiner are the checkpoint's" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_goes_on_and_exports_after_all_its_files_have_moved(files, run, tmp_path, capsys):
    before = shutil.copytree(files, tmp_path / "before")
    train(distilling(before), run, "train.stop_at=2").ok()
    after, trained = before.rename(tmp_path / "after"), weights_of(run, "student")
    config = write_config(distilling(after), run)
    assert command("convert", run, tmp_path / "export") == 0 and command("eval", run) == 2
    assert "--config" in capsys.readouterr().err and command("eval", run, "--config", config) == 0
    assert command("convert", run, tmp_path / "knowing", "--config", config) == 0
    assert ds_train.load_model(tmp_path / "knowing").weight.equal(trained["weight"])
    assert "Resuming from" in train(distilling(after), run).ok().out

    shutil.copy(after / "other.safetensors", after / "teacher.safetensors")
    assert "the helper teacher has other weights" in train(distilling(after), run, "train.length=5").err
    accepted = train(distilling(after), run, "train.length=5", "resume.reset_nets=[teacher]").ok()
    assert "teacher has other weights from here on" in accepted.out


@pytest.mark.slow
def test_a_switch_that_only_shifts_the_random_numbers_is_accepted(files, run):
    config = distilling(files) | dict(task=dict(type="WithOptionalHelper"), init_from=None)
    train(config, run, "data.val=None", "train.stop_at=1").ok()
    assert (
        "the weights of main are the checkpoint's"
        in train(config, run, "data.val=None", "task.perceptual=True").ok().out
    )


def test_a_networks_other_settings_file_is_no_move(files, halfway, run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ds_train.commands.check.command.try_job", lambda *_: None)
    for name, text in dict(first="1", copy="1", other="100").items():
        (tmp_path / name).write_text(text)
    manifest = read_manifest(path := checkpoints(shutil.copytree(halfway, run))[-1])
    manifest.config["task"]["student"]["settings"] = str(tmp_path / "first")
    (path / "manifest.json").write_bytes(manifest.to_bytes())
    check = "check", write_config(distilling(files), run), "--work-dir", run, "--cfg-options"
    assert command(*check, f"task.student.settings={tmp_path}/copy") == 0
    assert command(*check, f"task.student.settings={tmp_path}/other") == 2
    assert "cannot go on" in capsys.readouterr().err


def test_a_new_constructor_argument_at_its_default_is_no_change(run, capsys, monkeypatch):
    monkeypatch.setattr("ds_train.commands.check.command.try_job", lambda *_: None)
    train(regression(), run, "train.stop_at=1").ok()
    manifest = read_manifest(path := checkpoints(run)[-1])
    del manifest.config["task"]["model"]["dropout"], manifest.config["ema"]["every"]
    (path / "manifest.json").write_bytes(manifest.to_bytes())
    check = "check", run.with_suffix(".json"), "--work-dir", run, "--cfg-options", "train.stop_at=1"
    assert command(*check) == 0 and "changed" not in capsys.readouterr().err
    assert command(*check, "task.model.dropout=0.5") == 2 and "dropout: 0.2 -> 0.5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("optimizer", "stage"), quick([("AdamW", 0), ("AdamW", 2), ("AdamW", 3), ("Muon", 3)], ("AdamW", 2))
)
def test_a_thawed_parameter_gets_the_updates_of_a_new_adam(run, optimizer, stage):
    """Adam's first update is the rate times the gradient's sign. A stale count of 6 steps would halve it."""
    optim = dict(
        type=optimizer, lr=1e-3, eps=1e-12, weight_decay=0, groups=[dict(match="head.bias", frozen=True)]
    )
    config, key = regression(optim=optim, train=dict(length=8)), "main/weights/head.bias"
    train(config, run, "train.stop_at=6").ok()
    before, thawed = tensors(run)[key], ("optim.groups=[]", f"engine.zero_stage={stage}")
    train(config, run, *thawed, "train.stop_at=7", ranks=2).ok()
    torch.testing.assert_close((tensors(run)[key] - before).abs(), torch.full((3,), 1e-3), rtol=0, atol=1e-6)
    train(config, run, *thawed, ranks=3).ok()
    state = read_manifest(checkpoints(run)[-1]).nets["main"]
    assert state.optimizer_counters == {"step": 8}
    assert [(late_group.parameters, late_group.counters) for late_group in state.late_groups] == [
        (["head.bias"], {"step": 2})
    ]


@pytest.mark.parametrize("corrected", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_average_gives_no_weight_to_its_untrained_start(run, corrected):
    config = regression(ema=dict(bias_correction=corrected), checkpoint=dict(every=1, keep=None))
    for stop_at in (0, 3):
        train(config, run, f"train.stop_at={stop_at}").ok()
    first, *trained = (tensors(path)["main/weights/gain"].double() for path in checkpoints(run))
    shares = torch.tensor([0.999**2, 0.999, 1]).double() * 0.001
    total = torch.stack(trained) @ shares
    expected = total / shares.sum() if corrected else total + 0.999**3 * first
    assert (trained[-1] - first).abs() > 1e-2
    assert of_kind(tensors(run), "ema")["main/ema/gain"].item() == pytest.approx(expected.item(), abs=1e-6)


def with_options_on_rank_1(arguments, options):
    import os

    return run_main(arguments + (["--cfg-options", *options] if os.environ["RANK"] == "1" else []))


@pytest.mark.parametrize(
    ("options", "words"),
    quick(
        [
            (["optim.schedule={type: Cosine}"], "optim.schedule.type is 'Cosine' and not absent"),
            (["evaluation.best=val/error"], "evaluation.best is 'val/error' and not None"),
            (["task.teacher={files}/other.safetensors"], "other frozen weights than rank 0 in teacher"),
        ],
        (["optim.schedule={type: Cosine}"], "optim.schedule.type is 'Cosine' and not absent"),
    ),
)
def test_nodes_that_differ_in_a_key_or_a_helper_do_not_train_together(files, run, options, words):
    arguments = [str(write_config(distilling(files), run)), "--work-dir", str(run)]
    options = [option.replace("{files}", str(files)) for option in options]
    result = Job(with_options_on_rank_1, arguments, options, ranks=2).finish()
    assert result.statuses == [2, 2] and words in result.err, result.err
