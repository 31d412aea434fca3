"""`predict` with a detector, and OpenTAD's checkpoints."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ds_train
from ds_train.data import probe, read_frames
from ds_train.models.detection.data.datasets import ActionFeatures
from ds_train.models.detection.generated import generated_features, generated_videos
from ds_train.models.detection.scoring.segments import Segments
from ds_train.models.detection.timeline import LEFT, RIGHT, TOP, WIDTH, timeline
from tests.support.actions import from_json
from tests.support.commands import command, predict
from tests.support.folders import contents
from tests.support.jobs import of_kind, tensors, train


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detectors")
    for name in ("tiny", "tiny_e2e"):
        options = (
            "train.length=2",
            "evaluation.start=2",
            "evaluation.micro_batch_size=1",
            "data.num_workers=0",
        )
        train(f"detection/{name}", folder / name, *options).ok()
    return folder


def detections(path):
    return json.loads(path.read_text())["results"]


def assert_same(ours, theirs):
    ours, theirs = (from_json(entries) for entries in (ours, theirs))
    assert len(ours) == len(theirs) > 10 and ours.labels[:5].tolist() == theirs.labels[:5].tolist()
    np.testing.assert_allclose(ours.times[:5], theirs.times[:5], atol=0.011)
    np.testing.assert_allclose(ours.scores, theirs.scores, atol=2e-4)


def test_a_feature_file_gives_the_detections_of_validation(runs, tmp_path):
    source = Path(generated_features(), "features/video_05.npy")
    assert predict(runs / "tiny", source, tmp_path / "found.json", "fps=30") == 0
    expected = detections(runs / "tiny/results/val/result_detection.json")["video_05"]
    assert_same(detections(tmp_path / "found.json")["video_05"], expected)
    assert Image.open(tmp_path / "found.png").width == WIDTH
    least = expected[5]["score"]
    assert predict(runs / "tiny", source, tmp_path / "best.json", f"min_score={least}", "duration=100") == 0
    best = detections(tmp_path / "best.json")["video_05"]
    assert 6 <= len(best) < len(expected) and min(detection["score"] for detection in best) == least


def test_an_export_predicts_without_its_classifiers_file(runs, tmp_path, capsys):
    export = tmp_path / "export"
    assert command("convert", runs / "tiny", export) == 0
    config = json.loads((export / "config.json").read_text())
    config["task"]["post_processing"]["external_cls"] = dict(
        type="CUHKANETClassifier", path=str(tmp_path / "gone.json")
    )
    (export / "config.json").write_text(json.dumps(config))
    assert predict(export, Path(generated_features(), "features/video_05.npy"), tmp_path / "found.json") == 0
    assert detections(tmp_path / "found.json")["video_05"] and "is not there" in capsys.readouterr().err


def test_a_folder_of_videos_gives_the_detections_of_validation(runs, tmp_path, capsys):
    (videos := tmp_path / "videos").mkdir()
    shutil.copy(Path(generated_videos(), "videos/clip_05.mp4"), videos)
    (videos / "broken.mp4").write_text("no video")
    assert command("convert", runs / "tiny_e2e", tmp_path / "export") == 0
    assert predict(tmp_path / "export", videos, tmp_path / "out") == 2
    assert "broken.mp4" in "".join(capsys.readouterr())
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["clip_05.json", "clip_05.png"]
    expected = detections(runs / "tiny_e2e/results/val/result_detection.json")["clip_05"]
    assert_same(detections(tmp_path / "out/clip_05.json")["clip_05"], expected)


def test_extracted_features_are_the_backbones_and_can_be_trained_on(runs, tmp_path):
    data = Path(generated_videos())
    assert predict(runs / "tiny_e2e", data / "videos", tmp_path, "features=True") == 0
    video, features = data / "videos/clip_00.mp4", torch.tensor(np.load(tmp_path / "clip_00.npy"))
    steps, backbone = range(0, probe(video).frames, 2), ds_train.load_model(runs / "tiny_e2e").backbone
    assert features.shape == (len(steps), 32) and 48 < len(steps) < 96
    with torch.no_grad():
        first, last = (
            backbone(read_frames(video, window)[None], 48)[0].T for window in (steps[:48], steps[-48:])
        )
    torch.testing.assert_close(features, torch.cat([first, last[96 - len(steps) :]]))
    assert (
        len(ActionFeatures(ann_file=data / "labels.csv", data_path=tmp_path, fps=10, feature_stride=2)) == 30
    )


@pytest.mark.parametrize(
    ("model", "source", "options", "words"),
    [
        ("tiny", "videos/clip_00.mp4", [], "is no feature file"),
        ("tiny", "videos", [], "has no backbone, so it cannot take videos"),
        ("tiny", "videos", ["features=True"], "cannot extract features"),
        ("tiny_e2e", "videos/clip_00.mp4", ["window_size=10"], "total_frames is 48"),
        ("tiny_e2e", "videos/clip_00.mp4", ["class_map=[a,b,c]"], "names 3 classes, and the model has 2"),
    ],
)
def test_a_mistake_is_explained(runs, tmp_path, capsys, model, source, options, words):
    assert predict(runs / model, Path(generated_videos(), source), tmp_path / "out", *options) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_an_opentad_checkpoint_is_converted_and_starts_a_run(runs, tmp_path, run):
    ours = ds_train.load_model(runs / "tiny_e2e").state_dict()

    def theirs(name):
        if name.startswith("backbone."):
            name = name.replace("mlp.0", "mlp.layers.0.0").replace("mlp.2", "mlp.layers.1")
            name = name.replace("backbone.", "backbone.model.", 1).replace(
                "patch_embed", "patch_embed.projection"
            )
        return f"module.{name}"

    live = {theirs(name): tensor for name, tensor in ours.items()}
    live |= {
        "module.backbone.model.backbone.fc_norm.weight": torch.ones(32),
        "module.rpn_head.loss_normalizer": torch.tensor(37.9),
    }
    averaged = {name: tensor + 1 for name, tensor in live.items()} | {
        "module.rpn_head.loss_normalizer": torch.tensor(0)
    }
    torch.save(
        dict(epoch=4, state_dict=live, state_dict_ema=averaged, optimizer={}),
        file := tmp_path / "epoch_4.pth",
    )
    expected = {name: tensor + 1 for name, tensor in ours.items()} | {
        "rpn_head.loss_normalizer": torch.tensor(37.9)
    }

    assert command("convert", file, tmp_path / "export", "--config", "detection/tiny_e2e") == 0
    torch.testing.assert_close(
        ds_train.load_model(tmp_path / "export").state_dict(), expected, rtol=0, atol=0
    )
    video = Path(generated_videos(), "videos/clip_00.mp4")
    assert predict(tmp_path / "export", video, tmp_path / "found.json", "class_map=[x,y]") == 0
    train(
        "detection/tiny_e2e",
        run,
        f"init_from={file}",
        "train.length=0",
        "data.val=None",
        "evaluation.best=None",
    ).ok()
    started = {key.split("/")[2]: tensor for key, tensor in of_kind(tensors(run), "weights").items()}
    torch.testing.assert_close(started, expected, rtol=0, atol=0)


def test_the_timeline_draws_a_segment_at_its_time():
    picture = timeline("a\nvideo" * 99, (0, 100), Segments.of([[20, 50]], ["<long> " * 50], [1.0]))
    row = picture[TOP + 30, LEFT:].int()
    coloured = (row.amax(dim=1) - row.amin(dim=1) > 30).nonzero()[[0, -1], 0] / (WIDTH - LEFT - RIGHT)
    assert coloured.tolist() == pytest.approx([0.2, 0.5], abs=0.003)
    assert timeline("empty", (0, 0.04), Segments.of([], [])).shape[1:] == (WIDTH, 3)


def test_a_timeline_replaces_an_earlier_one_but_no_picture_of_the_users(runs, tmp_path, capsys):
    source = Path(generated_features(), "features/video_05.npy")
    assert [predict(runs / "tiny", source, tmp_path / "found.json") for _ in range(2)] == [0, 0]
    for output, picture in ((tmp_path / "a.json", "a.png"), (tmp_path, "video_05.png")):
        Image.new("RGB", (4, 4)).save(tmp_path / picture)
        before = contents(tmp_path)
        assert predict(runs / "tiny", source, output) == 2
        assert f"{picture} would be replaced" in capsys.readouterr().err and contents(tmp_path) == before


def test_eval_replaces_its_own_results_but_not_the_runs(runs, tmp_path, capsys):
    before = contents(runs / "tiny")
    assert command("eval", runs / "tiny", "-o", runs / "tiny/results") == 2
    assert "would be replaced" in capsys.readouterr().err and contents(runs / "tiny") == before
    assert [command("eval", runs / "tiny", "-o", tmp_path) for _ in range(2)] == [0, 0]
