"""The package as pip installs it, away from the clone."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.jobs import ROOT, lines

LOAD = "import ds_train, models, data, config\n"
LOAD += "print(type(ds_train.load_model('export')).__name__, ds_train.__file__)"


def call(*words, **settings):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, env=variables, check=False, **settings
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_converts_and_loads_beside_a_users_own_modules(tmp_path, source):
    (clone := tmp_path / "clone").mkdir()
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name, follow_symlinks=False)
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, clone)
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m all"):
            call("git", *words.split(), cwd=clone)
    # It borrows our dependencies. A path in a .pth file does not bring along the editable install.
    call(sys.executable, "-m", "venv", "--without-pip", env := tmp_path / "env")
    next(env.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{clone.as_uri()}"
    call(env / "bin/python", "-m", "pip", "install", "--no-deps", "--ignore-installed", package)
    shutil.rmtree(clone)

    (own := tmp_path / "project/models").mkdir(parents=True)
    for name in ("models/__init__.py", "data.py", "config.py"):
        (own.parent / name).touch()
    short = "--cfg-options", "train.length=2", "evaluation.max_samples=1", "data.num_workers=0"
    ranks = 1 if source == "wheel" else 2
    call(env / "bin/ds-train", "train", "video_vae/tiny", "--nproc", ranks, *short, cwd=own.parent)
    assert lines(own.parent / "runs/video_vae/tiny")[-1]["val/psnr"] > 0
    call(env / "bin/ds-train", "convert", "runs/video_vae/tiny", "export", cwd=own.parent)
    assert call(env / "bin/python", "-c", LOAD, cwd=own.parent).startswith(f"WFVAE {env}")
