"""Tells unrelated photos from the frames of a video, when both are numbered and of one size."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from ds_train.data.order import evenly_spaced
from ds_train.errors import Unreadable

CAMERA_NAME = re.compile(r"[A-Z_][A-Z0-9_]{3}[0-9]{4}\.|(DJI|DSC|IMG|PXL)[-_]?[0-9]|(?i:photo)")
"""The DCF standard's four characters and four digits, as in DSCF0001.JPG, or a phone's own pattern."""
FEWEST_PICTURES = 5
PAIRS = 8
GRID = 8, 8
CHANGED_LEVELS = 24


def check_continuity(folder: Path, names: list[str], read: Callable[[Path], Image.Image]) -> list[str]:
    """Refuse a camera's photos that do not follow on from each other, and warn of other such pictures.

    Footage that was sampled very sparsely looks the same, so the pictures alone do not decide.
    """
    try:
        if len(names) < FEWEST_PICTURES or not _are_unrelated([folder / name for name in names], read):
            return []
    except Unreadable:  # Damage is reported by the read that meets it.
        return []
    if CAMERA_NAME.match(names[0]):
        raise Unreadable(
            folder,
            f"holds unrelated photos ({names[0]} to {names[-1]}), which are not the frames of one video. "
            f"If they are, name them as in frame_1{Path(names[0]).suffix}",
        )
    return ["is used as one video, though each picture looks unrelated to the next"]


def _are_unrelated(paths: list[Path], read: Callable[[Path], Image.Image]) -> bool:
    """Tell whether neighbours nearly always differ nearly everywhere, and as much as distant pictures do."""
    places, alike = evenly_spaced(PAIRS, len(paths) - 1), 0
    firsts, distances = [], []
    for place in places:
        first, second = (
            np.asarray(read(path).resize(GRID, Image.Resampling.BOX), dtype=np.int16)
            for path in paths[place : place + 2]
        )
        change = np.abs(first - second)
        alike += (change.max(axis=-1) > CHANGED_LEVELS).mean() < 0.6
        if alike > len(places) // 4:  # Photographers take some pictures twice.
            return False
        firsts.append(first)
        distances.append(change.mean())
    distant = np.abs(np.array(firsts) - np.roll(firsts, len(firsts) // 2, axis=0)).mean()
    return bool(np.mean(distances) > 0.7 * distant)
