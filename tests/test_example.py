"""examples/own_model, as its docs use it."""

import json
import subprocess
import sys

import pytest

from ds_train.cli import main
from tests.support.jobs import ROOT, Job, lines, train

FOLDER = ROOT / "examples/own_model"
CONFIG = str(FOLDER / "config.py")
USE = """
import sys, torch, ds_train
try:
    ds_train.load_model(sys.argv[1])
except Exception as error:
    print(error, "next_frame" in sys.modules)
import next_frame
past, future = map(torch.stack, zip(*[next_frame.MovingSquares(1)[0] for _ in range(200)]))
print((ds_train.load_model(sys.argv[1])(past) - future).square().mean().item())
"""


def command(*words):
    return Job(main, list(map(str, words))).finish().ok().out


@pytest.mark.slow
def test_a_users_own_task_gets_every_command_and_its_export_runs_no_code(run, tmp_path):
    assert "One has (2, 16, 16), (1, 16, 16)" in command("check", CONFIG, "--gpus", 4)
    rows = json.loads(command("plan", CONFIG, "--json"))["settings"]
    assert rows[4]["activations"] < rows[0]["activations"] / 2
    train(CONFIG, run, "train.stop_at=10", "engine.precision=bf16", ranks=2).ok()
    train(CONFIG, run, "engine.zero_stage=1", "engine.offload=optimizer").ok()
    first, *_, last = lines(run)
    assert last["val_ema/error"] < first["val/error"] / 10 and any((run / "previews").iterdir())

    command("convert", run, tmp_path / "export")
    scores = json.loads(command("eval", tmp_path / "export", "--config", CONFIG))
    assert scores["val/error"] == pytest.approx(last["val_ema/error"], rel=1e-4)
    out = subprocess.check_output([sys.executable, "-c", USE, tmp_path / "export"], cwd=FOLDER, text=True)
    assert (
        "import next_frame first" in out
        and "False" in out
        and float(out.split()[-1]) < first["val/error"] / 10
    )
