"""Test starting a run from the weights of another run, an export or another project."""

import logging

import pytest
import torch
import torchvision
from safetensors.torch import save_file

import ds_train
from ds_train.cli import main
from ds_train.config.schema import InitFrom
from ds_train.errors import UserError
from ds_train.weights.warm_start import warm_start
from tests.support import originals
from tests.support.jobs import checkpoints, of_kind, tensors, train
from tests.support.toys import Mlp, gan, regression


@pytest.fixture
def report(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ds_train"), "propagate", True)
    caplog.set_level(logging.INFO, "ds_train")
    return caplog


@pytest.mark.slow
def test_a_run_a_checkpoint_and_an_export_give_the_same_start_which_training_keeps(tmp_path):
    """DeepSpeed would undo weights that are loaded after it has started."""
    train(regression(), old := tmp_path / "old", ranks=2).ok()
    assert main(["convert", str(old), str(tmp_path / "export")]) == 0
    expected = {
        key.replace("/ema/", "/weights/"): tensor for key, tensor in of_kind(tensors(old), "ema").items()
    }
    for stage, source in enumerate([old, checkpoints(old)[0], tmp_path / "export"], start=1):
        options = (
            f"init_from={source}",
            f"engine.zero_stage={stage}",
            "seed=1",
            "optim.lr=0",
            "train.length=1",
        )
        assert (
            "loaded 22 of 22 tensors"
            in train(regression(), tmp_path / f"new{stage}", *options, ranks=2).ok().out
        )
        new = tensors(tmp_path / f"new{stage}")
        assert all(new[key].equal(expected[key]) for key in expected)


def test_a_resumed_run_no_longer_needs_its_source(run, tmp_path):
    torch.save({"model": Mlp().state_dict()}, source := tmp_path / "start.pt")
    train(regression(init_from=str(source)), run, "train.stop_at=1").ok()
    source.unlink()
    train(regression(init_from=str(source)), run).ok()


def test_the_original_projects_training_file_fills_both_networks(run, tmp_path):
    originals.training_file(tmp_path / "checkpoint-5.ckpt", originals.WEIGHTS, ema=originals.WEIGHTS)
    config = gan(train=dict(length=0), init_from=str(tmp_path / "checkpoint-5.ckpt"))
    config["task"]["model"] |= {
        key: originals.CONFIG[key] for key in originals.CONFIG if key in config["task"]["model"]
    }
    config["task"]["discriminator"] |= dict(width=4, depth=4)
    train(config, run).ok()
    originals.assert_is_the_reference_model(ds_train.load_model(run))
    assert tensors(run)["discriminator/weights/layers.2.weight"].equal(
        originals.CRITIC["discriminator.main.2.weight"]
    )


@pytest.fixture
def source(tmp_path):
    weights = {
        "old.head.weight": torch.ones(5, 13),
        "old.norm.weight": torch.full((13,), 7.0),
        "spare": torch.ones(1),
    }
    save_file(weights, tmp_path / "weights.safetensors")
    return str(tmp_path / "weights.safetensors")


def test_prefixes_are_mapped_and_the_outcome_is_reported(source, report):
    model = Mlp()
    head = model.head.weight.clone()
    warm_start(
        {"main": model},
        [InitFrom(path=source, prefixes={"old.": ""}, skip_mismatched=True, partial=True)],
        set(),
    )
    assert model.norm.weight.eq(7).all() and model.head.weight.equal(head)
    for part in (
        "loaded 1 of 22",
        "1 skipped for their shape: head.weight (5, 13) for (3, 13)",
        "20 left random",
        "1 unused in the source: spare",
    ):
        assert part in report.text


@pytest.mark.parametrize(
    ("prefixes", "words"),
    [({}, "no tensor matches"), ({"old.": ""}, "skip_mismatched=True"), ({"odl.": ""}, "no tensor starts")],
)
def test_a_source_that_does_not_fit_is_an_error(source, prefixes, words):
    with pytest.raises(UserError, match=words):
        warm_start({"main": Mlp()}, [InitFrom(path=source, prefixes=prefixes)], set())


def test_tensors_left_over_on_both_sides_are_an_error_unless_another_source_fills_them(source, tmp_path):
    part = InitFrom(path=source, prefixes={"old.": ""}, skip_mismatched=True)
    with pytest.raises(
        UserError, match=r"leaves 20 tensors of main random .* 1 of its own .*spare.*partial=True"
    ):
        warm_start({"main": Mlp()}, [part], set())
    torch.save(Mlp().state_dict(), base := tmp_path / "base.pt")
    warm_start({"main": (model := Mlp())}, [InitFrom(path=str(base)), part], set())
    assert model.norm.weight.eq(7).all()
    with pytest.raises(UserError, match="put the base model first"):
        warm_start({"main": Mlp()}, [part, InitFrom(path=str(base))], set())


@pytest.mark.slow
def test_a_hugging_face_name(report):
    model = torchvision.models.resnet18(num_classes=3)
    warm_start({"main": model}, [InitFrom(path="timm/resnet18.a1_in1k", skip_mismatched=True)], set())
    assert "loaded 120 of 122" in report.text and model.bn1.num_batches_tracked > 0
