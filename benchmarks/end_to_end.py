"""Measures how fast the video VAE trains from 1080p files, on two CPU ranks with a loader worker each.

    python benchmarks/end_to_end.py [--source VIDEO] [--models tiny small]

The baseline is the plain PyTorch loop of `timed.py` under DDP, with decord at native size and a float resize.
Clips are 17 frames at stride 2. `tiny` is the tiny config at 32x32, and `small` is `gan_step` of `models.py`.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from jobs import FOLDER, Job, config_file, training
from timed import timed_config
from usual_gan import SMALL_VAE, random_lpips
from video_reading import FRAMES, SHIPPED, STRIDE, make_1080p

RANKS, FILES = 2, 8
WINDOW, LAPS = 4, 5
"""LAPS windows of WINDOW steps are timed, after one window that warms up."""


def samples_per_second(command: list[object]) -> float:
    with Job(command, RANKS, DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1") as job:
        return RANKS * WINDOW * LAPS / sum([job.lap() for _ in range(2 + LAPS)][2:])


def compare(model: str, videos: Path, scratch: Path) -> None:
    """Print the samples per second of the baseline and of ds-train for one model."""
    name, size, options = "video_vae/tiny", 32, ["task.disc_start=0"]
    if model == "small":
        name, size, options = "video_vae/wfvae_l", 64, [*SMALL_VAE, random_lpips(scratch)]
    options += ["engine.precision=fp32", "custom_imports=[usual_reader]"]
    clips, configs = dict(root=str(videos), num_frames=FRAMES, stride=STRIDE, size=size), {}
    for reader in (dict(type="UsualClips"), dict(type="VideoFolder", clips_per_video=1000)):
        data = dict(train=clips | reader, batch_size=RANKS, num_workers=1)
        configs[reader["type"]] = timed_config(name, options, data, WINDOW, scratch)
    baseline = samples_per_second(
        [sys.executable, FOLDER / "timed.py", config_file(configs["UsualClips"], scratch)]
    )
    ours = samples_per_second(training(configs["VideoFolder"], scratch))
    print(
        f"{model}: baseline {baseline:.2f}, ds-train {ours:.2f} samples/s, {ours / baseline:.1f} times",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--source", type=Path, default=SHIPPED)
    parser.add_argument("--models", nargs="+", choices=["tiny", "small"], default=["tiny", "small"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ["DS_TRAIN_CACHE"] = name
        (videos := Path(name, "videos")).mkdir()
        make_1080p(arguments.source, videos / "0.mp4")
        for number in range(1, FILES):
            (videos / f"{number}.mp4").hardlink_to(videos / "0.mp4")
        for model in arguments.models:
            compare(model, videos, Path(name))


if __name__ == "__main__":
    main()
