"""Test what a run logs, and that its history is cut at the resumed step."""

import json

import pytest
from PIL import Image

from ds_train.data import probe
from ds_train.monitor import history
from tests.support.jobs import lines, train
from tests.support.plain import train_plainly
from tests.support.toys import gan


def test_what_a_run_shows_of_itself(run):
    config = gan(logging=dict(every=4), evaluation=dict(previews=1), ema=None)
    config["data"]["val"] = dict(type="Noise", size=2)
    result = train(config, run, ranks=2).ok()
    first, last = lines(run)
    assert set(first) == {"step", "val/psnr", "val/ssim", "val/flicker"}
    assert all(last[f"perf/{name}"] > 0 for name in ("samples_per_s", "data_wait_s", "peak_memory_gib"))
    terms = "pixel reconstruction kl wavelet adversarial adaptive_weight latent_std lr grad_norm loss_scale"
    assert {f"train/generator/{name}" for name in terms.split()} < set(last)
    # An even interval still logs both networks, each as the mean since the line before.
    plain = train_plainly(gan()).losses
    assert last["train/generator/loss"] == pytest.approx((plain[0] + plain[2]) / 2, rel=1e-5)
    assert last["train/discriminator/loss"] == pytest.approx((plain[1] + plain[3]) / 2, rel=1e-5)

    video = probe(run / "previews/step_00000004_val_0_video.mp4")
    assert (video.frames, video.width, video.height) == (5, 32, 16)
    assert Image.open(run / "previews/step_00000004_val_0_frames.png").size == (80, 32)
    assert json.loads((run / "config.json").read_text())["task"]["kl_weight"] == 1e-6
    for text in (result.out, (run / "train.log").read_text()):
        assert all(
            text.count(part) == 1 for part in ("  encoder ", "LPIPS is off in the loss", "steps/s", " left")
        )
    assert result.err == "" and "deepspeed" not in result.out.lower() and "\x1b" not in result.out


@pytest.mark.parametrize(
    ("tail", "step", "kept"),
    [("", 2, 2), ("", 9, 3), ("", -1, 0), ('{"step": 4, "a', 9, 3), ("\0\0\n", 9, 3)],
)
def test_history_is_cut_at_the_resumed_step(tmp_path, tail, step, kept):
    for number in (1, 2, 3):
        history.append(tmp_path / "metrics.jsonl", number, {"a": float("nan")})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write(tail)
    history.cut_after(tmp_path / "metrics.jsonl", step)
    assert lines(tmp_path) == [{"step": number + 1, "a": None} for number in range(kept)]
