"""Test that `ds-train check` reports all of a config's problems and passes a sound config."""

import json

import pytest

from tests.support.brought import brought, small_pretrained_model
from tests.support.commands import command
from tests.support.jobs import train, write_config
from tests.support.toys import regression


def test_problems_of_every_kind_come_in_one_message(tmp_path, capsys):
    (tmp_path / "file").touch()
    mistakes = {
        "optim.lrr=1": "Did you mean 'lr'",
        "ema.decay=2": "ema.decay",
        "data.train.root=nowhere": "nowhere does not exist",
        "data.val.size=30": "data.val: ",
        "init_from=/no/weights": "init_from: /no/weights",
        "evaluation.best=val/pnsr": "Did you mean 'val/psnr'",
        "engine.deepspeed.zero_optimisation.stage=1": "Did you mean 'zero_optimization'",
        f"work_dir={tmp_path}/file/run": "cannot be written",
    }
    assert command("check", "video_vae/tiny", "--gpus", 3, "--cfg-options", *mistakes) == 2
    err = capsys.readouterr().err
    assert all(err.count(words) == 1 for words in [*mistakes.values(), "cannot be split over 3 ranks"]), err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["task.model.wdth=1", "data.train.unreadable=0"], ["Did you mean 'width'", "point-0 is unreadable"]),
        (
            ["data.micro_batch_size=5", "optim.groups.0.match=haed"],
            ["does not divide", "Did you mean 'head'"],
        ),
        (["data=5", "optim=None", "train.length=soon"], ["data=", "optim=", "train.length="]),
        (["data.train.size=-1", "ema.nets=[mian]"], ["data.train: Traceback", "Did you mean 'main'"]),
    ],
)
def test_a_faulty_part_does_not_hide_the_others(run, capsys, options, words):
    assert command("check", write_config(regression(), run), "--cfg-options", *options) == 2
    err = capsys.readouterr().err
    assert all(phrase in err for phrase in words), err


def test_a_sound_config_passes_and_nothing_is_written(run, capsys):
    assert command("check", "tokenizer/tiny", "--gpus", 4, "--work-dir", run) == 0
    out = capsys.readouterr().out
    assert "One has video (" in out and "4 (ranks)" in out and "is ready" in out and not run.exists()


def test_it_knows_whether_a_run_would_resume(run, capsys):
    train(regression(), run, "train.stop_at=1").ok()
    assert command("check", run / "config.json") == 0 and "Resuming from" in capsys.readouterr().err
    assert command("check", run / "config.json", "--cfg-options", "seed=1") == 2
    assert "seed: 0 -> 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("trait", "options", "words"),
    [
        ("WrongShapes", [], "shapes cannot be multiplied"),
        ("Complex", [], "complex parameter"),
        pytest.param("OwnReentrant", [], "reentrant backward pass", marks=pytest.mark.slow),
        pytest.param(
            "ReentrantBranch", ["engine.zero_stage=3"], "different branches", marks=pytest.mark.slow
        ),
        pytest.param(
            "FailsInEvaluation", ["data.val={type: Rows}"], "ZeroDivisionError", marks=pytest.mark.slow
        ),
    ],
)
def test_a_job_that_would_not_reach_its_first_save_is_not_ready(run, capsys, trait, options, words):
    config = write_config(brought(trait), run)
    assert command("check", config, "--gpus", 2, "--work-dir", run, "--cfg-options", "seed=0", *options) == 2
    assert words in capsys.readouterr().err and not run.exists()


def test_a_loss_that_needs_real_values_passes_without_a_warning(run, capsys):
    assert command("check", write_config(brought("ReadsItsValues"), run), "--work-dir", run) == 0
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_a_task_that_calls_from_pretrained_is_checked_and_planned(run, tmp_path, capsys, library):
    import accelerate  # noqa: F401 (the libraries load through it when it is installed)

    (model := small_pretrained_model(library)).bfloat16().save_pretrained(tmp_path / "model")
    task = dict(type="FromPretrained", library=library, folder=str(tmp_path / "model"))
    config = write_config(brought("Plain", task=task), run)
    assert command("check", config, "--work-dir", run) == 0 and "Warning" not in capsys.readouterr().err
    assert command("plan", config, "--json") == 0
    first = json.loads(capsys.readouterr().out)["settings"][0]
    assert (
        first["gradients"] == 4 * sum(weight.numel() for weight in model.parameters())
        and first["activations"]
    )


@pytest.mark.parametrize(
    ("trait", "words"),
    [
        ("LeavesATensorOnTheCpu", "return x + torch.ones(WIDTH)"),
        pytest.param("UnsafeUnderCudaAutocast", "unsafe to autocast", marks=pytest.mark.slow),
    ],
)
def test_what_fails_only_on_a_gpu_is_found_without_one(run, capsys, trait, words):
    config = write_config(brought(trait), run)
    assert command("check", config, "--work-dir", run, "--cfg-options", "engine.precision=bf16") == 2
    assert words in (err := capsys.readouterr().err) and "simulated GPUs" in err


def test_the_lines_that_wait_for_the_gpu_are_named(run, capsys):
    assert command("check", write_config(brought("Weighted"), run), "--work-dir", run) == 0
    assert (
        "wait for the GPU, which then idles, at " in (out := capsys.readouterr().out) and "brought.py:" in out
    )
