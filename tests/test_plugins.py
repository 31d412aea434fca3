"""What users register beside their tasks: optimizers, and formats of weight files."""

import json

import pytest
import torch

import ds_train
from ds_train.cli import main
from tests.support.jobs import Job, lines, tensors, train, write_config
from tests.support.toys import regression

IMPORTS = ["tests.support.toys", "tests.support.plugins"]


def test_an_optimizer_whose_state_is_only_a_count_resumes_exactly(run, tmp_path):
    config = regression(custom_imports=IMPORTS, optim=dict(type="Harmonic", lr=0.1))
    train(config, tmp_path / "undisturbed").ok()
    train(config, run, "train.stop_at=2").ok()
    train(config, run).ok()
    torch.testing.assert_close(tensors(run), tensors(tmp_path / "undisturbed"), rtol=0, atol=0)


def test_commands_read_a_format_that_their_config_imports(run, tmp_path):
    config = regression(custom_imports=IMPORTS, ema=None)
    config["data"]["val"] = dict(type="Points", size=5)
    train(config, run).ok()
    weights = ds_train.load_model(run).state_dict()
    torch.save({"nested": weights}, theirs := tmp_path / "theirs.pt")

    def in_a_new_process(*words):
        return Job(main, [*map(str, words), "--config", str(write_config(config, run))]).finish().ok().out

    assert json.loads(in_a_new_process("eval", theirs))["val/error"] == pytest.approx(
        lines(run)[-1]["val/error"]
    )
    in_a_new_process("convert", theirs, tmp_path / "export")
    torch.testing.assert_close(ds_train.load_model(tmp_path / "export").state_dict(), weights)
