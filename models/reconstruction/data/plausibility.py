"""Looks at a few scenes for slips that no single file shows: units, axes, and the direction of poses."""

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
NEAR = 0.05
"""Two depths agree within this share."""


def look_over(collection: Collection, unit: float) -> None:
    names, scenes = list(collection.offers), []
    for name in (names[number] for number in evenly_spaced(SCENES, len(names))):
        scene, frame = Scene(collection.root / name), collection.frames[name][0]
        with suppress(Unreadable):  # It is named when it is read.
            scenes.append([scene.view(frame, camera) for camera in range(min(CAMERAS, len(scene.cameras)))])
    views = [view for scene in scenes for view in scene if view.depth.any()]
    if not views:
        return
    offered = [
        each
        for each in ("masks", "keypoints", "joints")
        if any(getattr(offer, each) for offer in collection.offers.values())
    ]
    log.info(
        "%s: %s scenes with %s. The median depth is %.3g m.",
        *(
            collection.root,
            f"{len(collection.frames):,}",
            ", ".join(offered) or "no masks, keypoints or joints",
        ),
        unit * np.median([np.median(view.depth[view.depth > 0]) for view in views]),
    )
    if pairs := [
        pair
        for scene in scenes
        for pair in itertools.permutations(scene, 2)
        if all(view.depth.any() for view in pair)
    ]:
        agreeing, landed = np.sum([_agreement(*pair, unit) for pair in pairs], axis=0)
        if agreeing <= 0.3 * landed or agreeing < 0.01 * POINTS * len(pairs):
            log.warning(
                "In %s, what one camera sees is not where another sees it. Unless their views hardly "
                "overlap, check depth_unit, and that poses lead from camera to world, in metres, with x "
                "forward and z up.",
                collection.root,
            )
    keypoints = np.concatenate(
        [[], *(view.keypoints.ravel() for view in views if view.keypoints is not None)]
    )
    if (keypoints > 0).any() and not (keypoints > 2).any():
        log.warning(
            "In %s, the keypoints seem to be shares of the picture. They must be pixels.", collection.root
        )


def _agreement(view: View, other: View, unit: float) -> tuple[int, int]:
    """Of some of the view's points: how many lie on the other's surface, and how many land in its picture."""
    pixels = np.argwhere(view.depth)
    pixels = pixels[np.arange(POINTS) * len(pixels) // POINTS]
    rays = np.column_stack([(pixels[:, ::-1] - view.intrinsics[2:]) / view.intrinsics[:2], np.ones(POINTS)])
    pose = np.linalg.inv(other.pose) @ view.pose
    points = (rays * unit * view.depth[tuple(pixels.T)][:, None]) @ pose[:3, :3].T + pose[:3, 3]
    points = points[points[:, 2] > 0]
    places = (points[:, :2] / points[:, 2:] * other.intrinsics[:2] + other.intrinsics[2:]).round()
    inside = ((places >= 0) & (places < other.image.size)).all(1)
    seen = unit * other.depth[tuple(places[inside, ::-1].astype(int).T)]
    return int((abs(points[inside, 2] - seen) < NEAR * seen).sum()), int((seen > 0).sum())
