"""The data of the tiny configs, written once to the cache in the formats that users bring."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ds_train.data.video_writer import write_video
from ds_train.models.common.cached import cached_folder
from ds_train.storage.writing import write_json

VERSION = 1
"""Raise it when the data changes."""


def generated_features() -> str:
    """A folder with annotations.json, and 16 channels in features/*.npy for every 4th frame."""
    return cached_folder(f"detection_features_{VERSION}", _write_features)


def generated_videos() -> str:
    """A folder with labels.csv and videos/*.mp4. Every other video has a variable frame rate."""
    return cached_folder(f"detection_videos_{VERSION}", _write_videos)


def _events(
    random: np.random.Generator, duration: float, lengths: tuple[float, float], classes: int
) -> Iterator[tuple[float, float, int]]:
    end = 0.0
    while True:
        start = round(end + random.uniform(0.5, 2.5) * lengths[0], 2)
        if (end := round(start + random.uniform(*lengths), 2)) > duration:
            return
        yield start, end, int(random.integers(classes))


def _write_features(folder: Path) -> None:
    """An action adds its class's pattern to noise that is, step by step, about as strong."""
    random, labels, database = np.random.default_rng(0), ("jump", "run", "throw"), {}
    patterns = random.normal(size=(len(labels), 16))
    (folder / "features").mkdir(parents=True)
    for number in range(80):
        fps, steps = (24, 25, 30)[number % 3], int(random.integers(80, 160))
        times, features = np.arange(steps) * 4 / fps, random.normal(size=(steps, 16))
        events = list(_events(random, steps * 4 / fps, (1.0, 4.0), len(labels)))
        for start, end, label in events:
            features[(start <= times) & (times < end)] += patterns[label]
        np.save(folder / f"features/video_{number:02}.npy", features.astype(np.float32))
        database[f"video_{number:02}"] = {
            "subset": "validation" if number % 5 == 0 else "training",
            "duration": steps * 4 / fps,
            "frame": steps * 4,
            "annotations": [
                {"segment": [start, end], "label": labels[label]} for start, end, label in events
            ],
        }
    write_json(folder / "annotations.json", {"database": database})


def _write_videos(folder: Path) -> None:
    """A grey square drifts over a background of its own, and takes a colour during an action."""
    random, colours = np.random.default_rng(0), {"red": (230, 40, 40), "blue": (40, 70, 230)}
    rows: list[tuple[object, ...]] = [("video", "start", "end", "label", "subset")]
    (folder / "videos").mkdir(parents=True)
    for number in range(30):
        count = int(random.integers(120, 200))
        gaps = (
            np.where(np.arange(count) < count // 2, 1 / 16, 1 / 6) if number % 2 else np.full(count, 1 / 10)
        )
        times = np.concatenate([[0], gaps.cumsum()])
        events = list(_events(random, times[-1], (1.0, 3.0), len(colours)))
        frames = np.tile(
            random.integers(60, 140, (4, 4, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1), (count, 1, 1, 1)
        )
        corners = 8 + 8 * np.sin(times[:-1, None] * random.uniform(0.5, 2, 2) + random.uniform(0, 6, 2))
        for frame, time, (top, left) in zip(frames, times, corners.astype(int), strict=False):
            shown = [list(colours.values())[label] for start, end, label in events if start <= time < end]
            frame[top : top + 16, left : left + 16] = shown[0] if shown else 170
        name, subset = f"clip_{number:02}.mp4", "validation" if number % 5 == 0 else "training"
        write_video(folder / "videos" / name, frames, 10, times=times)
        rows += [(name, start, end, list(colours)[label], subset) for start, end, label in events]
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
