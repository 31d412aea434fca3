"""The data set: a sample is one frame of a scene, as some of its cameras see it."""

import bisect
import itertools
import logging
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from ds_train.data.media.recording import Size
from ds_train.errors import Unreadable, UserError, first_few
from ds_train.models.reconstruction.data.collection import find_scenes, usual_count
from ds_train.models.reconstruction.data.crop import Crop, Sizes, listed
from ds_train.models.reconstruction.data.plausibility import look_over
from ds_train.models.reconstruction.data.scene import DEPTH_UNIT, Scene
from ds_train.registry import DATASETS

log = logging.getLogger(__name__)

Value = TypeVar("Value")

MAX_VIEWS = 200
Views = Annotated[int, Field(gt=0, le=MAX_VIEWS)]


class Shape(NamedTuple):
    views: int
    size: Size


@DATASETS.register_module()
class RobotScenes:
    def __init__(
        self,
        root: list[Path],
        max_samples: list[PositiveInt | None] | None = None,
        depth_unit: list[PositiveFloat] | None = None,
        views: Views | tuple[Views, Views] = 2,
        size: Sizes = (476, 630),
        max_zoom: NonNegativeInt = 15,
        colour: bool = True,
        training: bool = False,
    ) -> None:
        fewest, most = (views, views) if isinstance(views, int) else views
        self.shapes = [Shape(count, each) for each in listed(size) for count in range(most, fewest - 1, -1)]
        if not self.shapes or not root:
            raise UserError(
                "root and size must not be empty, and views is a count, or the fewest and the most."
            )
        if not training and self.shapes[1:]:
            raise UserError(
                f"a held-out set has one count of views and one size, and got {views=} and {size=}."
            )
        self.training, self.max_zoom, self.colour = training, max_zoom, colour
        self.units = _for_each(root, "depth_unit", depth_unit or [DEPTH_UNIT])
        caps = _for_each(root, "max_samples", max_samples) if max_samples else [None] * len(root)
        self.collections = [find_scenes(folder, cap) for folder, cap in zip(root, caps, strict=True)]
        self.scenes = [(number, name) for number, each in enumerate(self.collections) for name in each.frames]
        counts = (len(frames) for each in self.collections for frames in each.frames.values())
        self.starts = [0, *itertools.accumulate(counts)]
        self.keypoints, self.joints = (
            usual_count(self.collections, each) for each in ("keypoints", "joints")
        )
        self.has_masks = any(offer.masks for each in self.collections for offer in each.offers.values())
        self._check_cameras(most)
        for collection, unit in zip(self.collections, self.units, strict=True):
            look_over(collection, unit)

    def _check_cameras(self, views: int) -> None:
        for each in self.collections:
            few = [name for name, offer in each.offers.items() if offer.cameras < views]
            if len(few) == len(each.offers) and not self.training:
                most = max(offer.cameras for offer in each.offers.values())
                raise UserError(
                    f"{views=}, but no scene of {each.root} has that many cameras. Set views={most}."
                )
            if few and self.training:
                log.warning(
                    "In %s, %s have fewer than %d cameras, and repeat some.", each.root, first_few(few), views
                )

    def __len__(self) -> int:
        return self.starts[-1]

    def names(self) -> Iterator[str]:
        for number, name in self.scenes:
            yield f"{number}/{name} ({len(self.collections[number].frames[name])} frames)"

    def sources(self) -> Iterator[tuple[Path, range]]:
        """Yield each scene's pictures with the frames in use, for `check_disjoint`."""
        for collection in self.collections:
            for name, frames in collection.frames.items():
                yield collection.root / name / "rgb", range(frames[0], frames[-1] + 1)

    def describe(self, index: int) -> str:
        _, path, frame = self._locate(index)
        return f"{path}, frame {frame}"

    def _locate(self, index: int) -> tuple[int, Path, int]:
        """The number of its root, its scene, and its frame."""
        place = bisect.bisect_right(self.starts, index) - 1
        number, name = self.scenes[place]
        collection = self.collections[number]
        return number, collection.root / name, collection.frames[name][index - self.starts[place]]

    def micro_batch_shapes(self, micro_batch_size: int) -> list[tuple[Shape, int]]:
        """`micro_batch_size` is a budget of pictures."""
        return [(shape, max(1, micro_batch_size // shape.views)) for shape in self.shapes]

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self.read(index, self.shapes[0])

    def read(self, index: int, shape: Shape) -> dict[str, Tensor]:
        """What a scene lacks is NaN or 0, in the same shape, so that any samples can share a batch."""
        number, path, frame = self._locate(index)
        scene = Scene(path)
        views = [
            self._view(scene, frame, camera, shape.size, self.units[number])
            for camera in self._cameras(scene, shape.views)
        ]
        sample = {key: np.stack([view[key] for view in views]) for key in views[0]}
        sample["joints"] = _counted(scene, "joint values", scene.joints(frame), (self.joints,))
        sample |= {
            "has_mask": np.array(scene.has("mask")),
            "has_keypoints": np.array(scene.has("keypoint_2d")),
        }
        return {
            key: torch.from_numpy(each.astype(np.float32) if each.dtype == np.float64 else each)
            for key, each in sample.items()
        }

    def _cameras(self, scene: Scene, views: int) -> list[int]:
        cameras = list(range(len(scene.cameras)))
        if self.training:
            random.shuffle(cameras)
        elif len(cameras) < views:
            raise Unreadable(scene.path, f"has fewer cameras than {views=}")
        return (cameras * views)[:views]

    def _view(self, scene: Scene, frame: int, camera: int, size: Size, unit: float) -> dict[str, np.ndarray]:
        view = scene.view(frame, camera)
        crop = Crop.covering(view.image, size, random.randint(0, self.max_zoom) if self.training else 0)
        image = crop.picture(view.image)
        return {
            "images": np.asarray(_recoloured(image) if self.training and self.colour else image),
            "depth": crop.nearest(view.depth) * unit,
            "mask": np.zeros(size, np.uint8) if view.mask is None else crop.nearest(view.mask),
            "keypoints": crop.pixels(_counted(scene, "keypoints", view.keypoints, (self.keypoints, 2))),
            "intrinsics": crop.intrinsics(view.intrinsics),
            "poses": view.pose,
        }


def _for_each(roots: list[Path], key: str, values: list[Value]) -> list[Value]:
    if len(values) not in (1, len(roots)):
        raise UserError(f"{key} has {len(values)} values, and root {len(roots)}. Give one, or one for each.")
    return values * (len(roots) // len(values))


def _counted(scene: Scene, what: str, values: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    if values is not None and values.shape != shape:
        raise Unreadable(scene.path, f"has {len(values)} {what}, where the set's scenes have {shape[0]}")
    return np.full(shape, np.nan) if values is None else values


def _recoloured(image: Image.Image) -> Image.Image:
    from torchvision.transforms import v2  # It takes seconds.

    changes = [
        v2.RandomApply([v2.ColorJitter(brightness=0.3, contrast=0.4, saturation=0.2, hue=0.1)], p=0.75),
        v2.RandomGrayscale(p=0.05),
        v2.RandomApply([v2.GaussianBlur(5, sigma=(0.1, 1.0))], p=0.05),
    ]
    return v2.Compose(changes)(image)
