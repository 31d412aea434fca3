import pytest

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
    assert all(each in err for each in words), err


def test_a_sound_config_passes_and_nothing_is_written(run, capsys):
    assert command("check", "tokenizer/tiny", "--gpus", 4, "--work-dir", run) == 0
    out = capsys.readouterr().out
    assert "One has video (" in out and "4 (ranks)" in out and "is ready" in out and not run.exists()


def test_it_knows_whether_a_run_would_resume(run, capsys):
    train(regression(), run, "train.stop_at=1").ok()
    assert command("check", run / "config.json") == 0 and "Resuming from" in capsys.readouterr().err
    assert command("check", run / "config.json", "--cfg-options", "seed=1") == 2
    assert "seed: 0 -> 1" in capsys.readouterr().err
