"""Test that `ds-train predict` turns videos into tokens and back."""

import shutil

import av
import pytest
import torch
from safetensors.torch import load_file, save_file

import ds_train
from ds_train.data import probe, read_frames
from ds_train.models.tokenizer import predict as codec
from tests.support import originals
from tests.support.commands import predict
from tests.support.videos import FOLDER, encode, frame_folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It was trained on clips of 3x16x16."""
    return originals.tinyworlds(tmp_path_factory.mktemp("model") / "tokenizer")


@torch.no_grad()
@pytest.mark.parametrize("frames", [1, 6, 17])
def test_a_video_becomes_tokens_clip_by_clip_and_comes_back(model, tmp_path, monkeypatch, frames):
    monkeypatch.setattr(codec, "TOKENS_PER_CALL", 100)
    source, network = encode(tmp_path / "in.mp4", frames), ds_train.load_model(model)
    clips = (read_frames(source, range(frames), size=(16, 16)).movedim(-1, 1) / 127.5 - 1).split(3)
    expected, ids = (torch.cat(parts, 1)[0] for parts in zip(*(network(c[None]) for c in clips), strict=True))
    assert predict(model, source, tmp_path / "ids.safetensors") == 0
    assert load_file(tmp_path / "ids.safetensors")["tokens"].equal(ids.int())

    assert predict(model, tmp_path / "ids.safetensors", back := tmp_path / "back.mp4") == 0
    assert predict(model, source, tmp_path / "direct.mp4") == 0
    assert back.read_bytes() == (tmp_path / "direct.mp4").read_bytes()
    assert (probe(back).frames, probe(back).fps) == (frames, 25)
    # A video file keeps the brightness of each pixel, and not all of the colour of a random model's noise.
    luma = torch.tensor([0.299, 0.587, 0.114])
    brightness = (expected.clamp(-1, 1).movedim(1, -1) + 1) * 127.5 @ luma
    assert (
        read_frames(back, range(frames)).float() @ luma - brightness
    ).abs().mean() < 0.2 * brightness.std()


def test_a_folder_goes_there_and_back_without_its_broken_file(model, tmp_path, capsys):
    encode(tmp_path / "videos/deep/a.b.mkv", 5)
    frame_folder(tmp_path / "videos/frames", count=4)
    shutil.copy(FOLDER / "truncated_faststart.mp4", tmp_path / "videos/cut.mp4")
    assert predict(model, tmp_path / "videos", tmp_path / "tokens", "size=16,24") == 2
    assert "cut.mp4" in "".join(capsys.readouterr())
    back = tmp_path / "back"
    assert predict(model, tmp_path / "tokens", back) == 0
    found = {str(path.relative_to(back)): probe(path) for path in back.rglob("*.mp4")}
    assert {name: (info.frames, info.width) for name, info in found.items()} == {
        "deep/a.b.mp4": (5, 24),
        "frames.mp4": (4, 24),
    }


@pytest.mark.parametrize(
    ("tokens", "metadata", "words"),
    [
        (torch.full((2, 4, 4), 10**6), {}, "holds the id 1000000"),
        (torch.full((2, 4, 4), -1), {}, "holds the id -1"),
        (torch.zeros(2, 4, 4), {}, "integer tensor"),
        (torch.zeros(2, 16, dtype=torch.int64), {}, "(frames, rows, columns)"),
        (torch.zeros(2, 4, 4, dtype=torch.int64), {"vocabulary": "7"}, "with 7 ids"),
        (torch.zeros(2, 4, 4, dtype=torch.int64), {"fps": "fast"}, "no number"),
    ],
)
def test_wrong_tokens_leave_no_output(model, tmp_path, capsys, tokens, metadata, words):
    save_file({"tokens": tokens}, source := tmp_path / "ids.safetensors", metadata or None)
    assert predict(model, source, tmp_path / "out.mp4") == 2
    assert words in capsys.readouterr().err and list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("stride", [1, 2])
def test_a_variable_rate_is_kept_also_through_a_token_file(model, tmp_path, stride):
    ticks = [0, 1, 2, 3, 10, 20, 21, 40]
    source, tokens = encode(tmp_path / "in.mp4", 8, ticks=ticks, bf=0), tmp_path / "ids.safetensors"
    assert predict(model, source, tokens, f"stride={stride}") == 0
    assert load_file(tokens)["tokens"].shape == (8 // stride, 4, 4)
    for given, output in ((source, tmp_path / "direct.mp4"), (tokens, tmp_path / "back.mkv")):
        assert predict(model, given, output, f"stride={stride}") == 0
        with av.open(output) as container:
            times = [frame.time for frame in container.decode(video=0)]
        assert times == pytest.approx([tick / 25 for tick in ticks[::stride]], abs=1e-3)


@pytest.mark.parametrize("times", [[0.0, 1.0], [0.0, 2.0, 1.0], [0.0, 1.0, float("inf")]])
def test_wrong_times_are_refused(model, tmp_path, capsys, times):
    tensors = {"tokens": torch.zeros(2, 4, 4, dtype=torch.int32), "times": torch.tensor(times)}
    save_file(tensors, source := tmp_path / "ids.safetensors")
    assert predict(model, source, tmp_path / "out.mp4") == 2
    assert "not 3 rising seconds" in capsys.readouterr().err
