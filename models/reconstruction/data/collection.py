"""Finds the scenes of a folder, and what they have to offer."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from ds_train.data.media.recording import os_errors_explained
from ds_train.data.order import evenly_spaced
from ds_train.data.progress import with_progress
from ds_train.errors import Unreadable, UserError, first_few
from ds_train.models.reconstruction.data.scene import CAMERAS, Scene, file_name

log = logging.getLogger(__name__)

Result = TypeVar("Result")

SURVEYED = 1000
"""Scenes of a folder that are checked at the start. All 100,000 would take each job of a cluster minutes."""
LINES_SHOWN = 8
AT_ONCE = 16
"""A network file system answers many questions in the time of one."""


class Offer(NamedTuple):
    """What one scene has. A count is 0 if it has none."""

    cameras: int
    masks: bool
    keypoints: int
    joints: int
    strays: tuple[str, ...]
    """The files in rgb/ that are not used."""


@dataclass(frozen=True)
class Collection:
    root: Path
    frames: dict[str, tuple[int, ...]]
    """Of each scene, by the name of its folder."""
    offers: dict[str, Offer]
    """Of the surveyed scenes that are whole."""


def find_scenes(root: Path, max_samples: int | None) -> Collection:
    """A scene that lacks only some files keeps its place, so mending it does not change the order."""
    with os_errors_explained(root):
        names = sorted(each.name for each in os.scandir(root) if each.is_dir() and each.name[0] != ".")
    names = ["."] if (root / CAMERAS).exists() else names
    frames: dict[str, tuple[int, ...]] = {}
    shared: dict[tuple[int, ...], tuple[int, ...]] = {}  # Most scenes have the same frames.
    problems, room = [], max_samples
    with closing(_each(Scene.frames, root, names)) as listed:
        for name, found in with_progress(listed, len(names), f"Listing {root}"):
            if isinstance(found, Unreadable):
                problems.append(f"{found} It is left out.")
                continue
            frames[name] = shared.setdefault(found[:room], found[:room])
            if room and not (room := room - len(frames[name])):
                break
    if not frames:
        raise UserError(
            " ".join(
                [
                    f"{root} holds no scene, which is a folder with {CAMERAS} and {file_name('rgb', 0, 0)}.",
                    *problems[:1],
                ]
            ).removesuffix(" It is left out.")
        )
    names = list(frames)
    surveyed = dict(_each(_offer, root, [names[number] for number in evenly_spaced(SURVEYED, len(names))]))
    offers = {name: each for name, each in surveyed.items() if isinstance(each, Offer)}
    problems += [str(each) for each in surveyed.values() if isinstance(each, Unreadable)]
    if not offers:
        raise UserError("\n  ".join([f"No scene of {root} is whole:", *problems[:LINES_SHOWN]]))
    _report(root, problems, offers)
    return Collection(root, frames, offers)


def _each(
    work: Callable[[Scene], Result], root: Path, names: Sequence[str]
) -> Generator[tuple[str, Result | Unreadable], None, None]:
    def attempt(name: str) -> tuple[str, Result | Unreadable]:
        try:
            return name, work(Scene(root / name))
        except Unreadable as error:
            return name, error

    with ThreadPoolExecutor(AT_ONCE) as threads:
        for first in range(0, len(names), 16 * AT_ONCE):  # In parts, since the caller may have enough.
            yield from threads.map(attempt, names[first : first + 16 * AT_ONCE])


def _offer(scene: Scene) -> Offer:
    scene.check_files()
    frame = scene.frames()[0]
    keypoints, joints = (
        0 if each is None else len(each) for each in (scene.keypoints(frame, 0), scene.joints(frame))
    )
    return Offer(len(scene.cameras), scene.has("mask"), keypoints, joints, scene.stray_pictures())


def _report(root: Path, problems: list[str], offers: dict[str, Offer]) -> None:
    for problem in problems[:LINES_SHOWN]:
        log.warning("%s", problem)
    if more := problems[LINES_SHOWN:]:
        log.warning("%d more scenes of %s have a fault.", len(more), root)
    if strays := [f"{name}/rgb/{stray}" for name, offer in offers.items() for stray in offer.strays]:
        log.warning(
            "In %s, %s are ignored: views have names like %s.",
            root,
            first_few(strays),
            file_name("rgb", 0, 0),
        )
    for field, folder in {"masks": "mask", "keypoints": "keypoint_2d", "joints": "qpos"}.items():
        without = [name for name, offer in offers.items() if not getattr(offer, field)]
        if 0 < len(without) < len(offers):
            log.warning(
                "In %s, %s go without %s: unlike the others they have no %s/.",
                root,
                first_few(without),
                field,
                folder,
            )


def usual_count(collections: Sequence[Collection], field: str) -> int:
    """Of joints or keypoints, or 0 if no scene has any. The folders must agree."""
    usual = {}
    for each in collections:
        if counts := Counter(filter(None, (getattr(offer, field) for offer in each.offers.values()))):
            usual[each.root] = counts.most_common(1)[0][0]
    if len(set(usual.values())) > 1:
        listed = ", ".join(f"{root} has {count}" for root, count in usual.items())
        raise UserError(f"the folders differ in their number of {field}: {listed}. A model is for one robot.")
    return next(iter(usual.values()), 0)
