"""Checks a few scenes for mistakes that no single file shows: wrong units, axes or direction of poses."""

import itertools
import logging
from contextlib import suppress

import numpy as np

from ds_train.data.order import evenly_spaced
from ds_train.errors import Unreadable
from ds_train.models.reconstruction.data.collection import Collection
from ds_train.models.reconstruction.data.scene import Scene, View

log = logging.getLogger(__name__)

SCENES, CAMERAS, POINTS = 4, 3, 2000
"""How many scenes are checked, how many cameras of each, and how many points of each view."""
DEPTH_TOLERANCE = 0.05
"""Two depths agree if they differ by less than this fraction."""


def check_plausibility(collection: Collection, unit: float) -> None:
    """Log a folder's labels and median depth, and warn if its geometry or keypoints look wrong.

    `unit` is the metres per step of a depth file.
    """
    names, scenes = list(collection.contents), []
    for name in (names[number] for number in evenly_spaced(SCENES, len(names))):
        scene, frame = Scene(collection.root / name), collection.frames[name][0]
        with suppress(Unreadable):  # A broken scene is reported when its samples are read.
            views = [scene.view(frame, camera) for camera in range(min(CAMERAS, len(scene.cameras)))]
            scenes.append([view for view in views if view.depth.any()])
    views = [view for scene in scenes for view in scene]
    if not views:
        return
    contents = collection.contents.values()
    kinds = "masks", "keypoints", "joints"
    labels = [kind for kind in kinds if any(getattr(scene, kind) for scene in contents)]
    described = ", ".join(labels) or "no masks, keypoints or joints"
    depth = unit * np.median([np.median(view.depth[view.depth > 0]) for view in views])
    count = f"{len(collection.frames):,}"
    log.info("%s: %s scenes with %s. The median depth is %.3g m.", collection.root, count, described, depth)
    if pairs := [pair for scene in scenes for pair in itertools.permutations(scene, 2)]:
        agreeing, overlapping = np.sum([_count_agreeing_points(*pair, unit) for pair in pairs], axis=0)
        # Warn if few of the overlapping points agree, or hardly any of all points.
        if agreeing <= 0.3 * overlapping or agreeing < 0.01 * POINTS * len(pairs):
            log.warning(
                "In %s, what one camera sees is not where another sees it. Unless their views hardly "
                "overlap, check depth_unit, and that poses lead from camera to world, in metres, with x "
                "forward and z up.",
                collection.root,
            )
    coordinates = [view.keypoints.ravel() for view in views if view.keypoints is not None]
    keypoints = np.concatenate([[], *coordinates])
    if (keypoints > 0).any() and not (keypoints > 2).any():
        log.warning(
            "In %s, the keypoints seem to be fractions of the picture. They must be pixels.", collection.root
        )


def _count_agreeing_points(view: View, other: View, unit: float) -> tuple[int, int]:
    """Project `POINTS` of one view's points into another view, and return two counts.

    The first is of the points that agree with the other view's depth, and the second is of all that land on a
    pixel with a depth.
    """
    pixels = np.argwhere(view.depth)
    pixels = pixels[np.arange(POINTS) * len(pixels) // POINTS]
    rays = np.column_stack([(pixels[:, ::-1] - view.intrinsics[2:]) / view.intrinsics[:2], np.ones(POINTS)])
    pose = np.linalg.inv(other.pose) @ view.pose
    points = (rays * unit * view.depth[tuple(pixels.T)][:, None]) @ pose[:3, :3].T + pose[:3, 3]
    points = points[points[:, 2] > 0]
    other_pixels = (points[:, :2] / points[:, 2:] * other.intrinsics[:2] + other.intrinsics[2:]).round()
    inside = ((other_pixels >= 0) & (other_pixels < other.image.size)).all(1)
    other_depth = unit * other.depth[tuple(other_pixels[inside, ::-1].astype(int).T)]
    agrees = abs(points[inside, 2] - other_depth) < DEPTH_TOLERANCE * other_depth
    return int(agrees.sum()), int((other_depth > 0).sum())
