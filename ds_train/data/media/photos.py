"""Detects folders of unrelated photos, which are numbered and of one size just like a video's frames."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from ds_train.data.order import evenly_spaced
from ds_train.errors import Unreadable

CAMERA_NAME = re.compile(r"[A-Z_][A-Z0-9_]{3}[0-9]{4}\.|(DJI|DSC|IMG|PXL)[-_]?[0-9]|(?i:photo)")
"""Matches a camera's file names: the standard form, such as DSCF0001.JPG, or a phone's, such as IMG_1."""
MIN_PICTURES = 5  # A folder with fewer pictures is not judged.
SAMPLED_PAIRS = 8
THUMBNAIL_SIZE = 8, 8
"""The size to which pictures are shrunk for the comparison."""
CHANGE_THRESHOLD = 24
"""A shrunk picture's pixel counts as changed if one of its channels differs by more than this."""


def check_continuity(folder: Path, names: list[str], read: Callable[[Path], Image.Image]) -> list[str]:
    """Return a warning if consecutive pictures look unrelated, or raise `Unreadable` if they are photos.

    Footage that was sampled very sparsely looks unrelated too. So a folder is refused only if its files also
    have a camera's names.
    """
    try:
        if len(names) < MIN_PICTURES or not _are_unrelated([folder / name for name in names], read):
            return []
    except Unreadable:  # Damage is reported later, when that picture is read.
        return []
    if CAMERA_NAME.match(names[0]):
        raise Unreadable(
            folder,
            f"holds unrelated photos ({names[0]} to {names[-1]}), which are not the frames of one video. "
            f"If they are, name them as in frame_1{Path(names[0]).suffix}",
        )
    return ["is used as one video, though each picture looks unrelated to the next"]


def _are_unrelated(paths: list[Path], read: Callable[[Path], Image.Image]) -> bool:
    """Tell whether a sample of consecutive pairs of pictures looks unrelated.

    It does if three quarters of the pairs differ in at least 60% of their area, and the pairs differ more
    than 70% as much as pictures that are far apart.
    """
    pair_starts, similar_pairs = evenly_spaced(SAMPLED_PAIRS, len(paths) - 1), 0
    firsts, pair_distances = [], []
    for start in pair_starts:
        first, second = (
            np.asarray(read(path).resize(THUMBNAIL_SIZE, Image.Resampling.BOX), dtype=np.int16)
            for path in paths[start : start + 2]
        )
        change = np.abs(first - second)
        similar_pairs += (change.max(axis=-1) > CHANGE_THRESHOLD).mean() < 0.6
        # A few similar pairs are allowed, since photographers take some pictures twice.
        if similar_pairs > len(pair_starts) // 4:
            return False
        firsts.append(first)
        pair_distances.append(change.mean())
    far_distance = np.abs(np.array(firsts) - np.roll(firsts, len(firsts) // 2, axis=0)).mean()
    return bool(np.mean(pair_distances) > 0.7 * far_distance)
