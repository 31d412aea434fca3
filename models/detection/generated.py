"""Generates the synthetic data of the tiny detection configs.

It is written once to the cache, in the same file formats that users bring.
"""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ds_train.data.video_writer import write_video
from ds_train.models.common.cached import cached_folder
from ds_train.storage.writing import write_json

VERSION = 1
"""Part of the cached folders' names. Increase it whenever the generated data changes."""


def generated_features() -> str:
    """Return a folder with annotations.json and features/*.npy, which has 16 channels for every 4th frame."""
    return cached_folder(f"detection_features_{VERSION}", _write_features)


def generated_videos() -> str:
    """Return a folder with labels.csv and videos/*.mp4. Every other video has a variable frame rate."""
    return cached_folder(f"detection_videos_{VERSION}", _write_videos)


def _random_actions(
    random: np.random.Generator, duration: float, lengths: tuple[float, float], classes: int
) -> Iterator[tuple[float, float, int]]:
    """Yield the start, end and class of random actions that follow each other without overlap."""
    end = 0.0
    while True:
        start = round(end + random.uniform(0.5, 2.5) * lengths[0], 2)
        if (end := round(start + random.uniform(*lengths), 2)) > duration:
            return
        yield start, end, int(random.integers(classes))


def _write_features(folder: Path) -> None:
    """Write features of Gaussian noise. An action adds its class's pattern, which is about as strong."""
    random, labels, database = np.random.default_rng(0), ("jump", "run", "throw"), {}
    patterns = random.normal(size=(len(labels), 16))
    (folder / "features").mkdir(parents=True)
    for number in range(80):
        fps, steps = (24, 25, 30)[number % 3], int(random.integers(80, 160))
        duration = steps * 4 / fps
        times, features = np.arange(steps) * 4 / fps, random.normal(size=(steps, 16))
        actions = list(_random_actions(random, duration, (1.0, 4.0), len(labels)))
        for start, end, label in actions:
            features[(start <= times) & (times < end)] += patterns[label]
        np.save(folder / f"features/video_{number:02}.npy", features.astype(np.float32))
        database[f"video_{number:02}"] = {
            "subset": "validation" if number % 5 == 0 else "training",
            "duration": duration,
            "frame": steps * 4,
            "annotations": [
                {"segment": [start, end], "label": labels[label]} for start, end, label in actions
            ],
        }
    write_json(folder / "annotations.json", {"database": database})


def _write_videos(folder: Path) -> None:
    """Write videos of a grey square that drifts over a random background, and is coloured during actions."""
    random, colours = np.random.default_rng(0), {"red": (230, 40, 40), "blue": (40, 70, 230)}
    rows: list[tuple[object, ...]] = [("video", "start", "end", "label", "subset")]
    (folder / "videos").mkdir(parents=True)
    for number in range(30):
        count = int(random.integers(120, 200))
        variable_gaps = np.where(np.arange(count) < count // 2, 1 / 16, 1 / 6)
        gaps = variable_gaps if number % 2 else np.full(count, 1 / 10)
        times = np.concatenate([[0], gaps.cumsum()])
        actions = list(_random_actions(random, times[-1], (1.0, 3.0), len(colours)))
        background = random.integers(60, 140, (4, 4, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
        frames = np.tile(background, (count, 1, 1, 1))
        corners = 8 + 8 * np.sin(times[:-1, None] * random.uniform(0.5, 2, 2) + random.uniform(0, 6, 2))
        for frame, time, (top, left) in zip(frames, times, corners.astype(int), strict=False):
            active = [list(colours.values())[label] for start, end, label in actions if start <= time < end]
            frame[top : top + 16, left : left + 16] = active[0] if active else 170
        name, subset = f"clip_{number:02}.mp4", "validation" if number % 5 == 0 else "training"
        write_video(folder / "videos" / name, frames, 10, times=times)
        rows += [(name, start, end, list(colours)[label], subset) for start, end, label in actions]
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
