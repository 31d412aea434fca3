"""`ds-train predict`: from the pictures of one moment to point clouds and cameras."""

import json
import logging
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ds_train.data.media.frame_folder import read_picture
from ds_train.data.media.recording import Size
from ds_train.errors import RunError, UserError
from ds_train.models.reconstruction.clouds import write_cloud
from ds_train.models.reconstruction.data.crop import Crop
from ds_train.models.reconstruction.geometry import TURN, inverse, moved, product, scaled
from ds_train.models.reconstruction.inputs import find_views, read_joints
from ds_train.models.reconstruction.networks.robo3r import Outputs, Robo3R
from ds_train.models.reconstruction.parts import coded, merged_points, predicted_masks
from ds_train.models.reconstruction.pictures import depth_picture, keypoint_picture, mask_picture, sheet
from ds_train.storage.staging import staged_output

log = logging.getLogger(__name__)

CAMERAS, PICTURE, VIEWS = "cameras.json", "views.png", "views"
JOINED = {"camera_to_robot": "robot.ply", "camera_to_first": "first_camera.ply"}
"""The clouds of all views, by the poses that join them."""


@dataclass(frozen=True)
class Learnt:
    """What the training data had. A head that saw no label gives noise."""

    sizes: list[Size]
    masks: bool
    keypoints: bool
    joints: bool
    robot_frame: bool


def reconstruct(
    model: Robo3R, source: Path, destination: Path, learnt: Learnt, *, joints: str | None, frame: int | None
) -> None:
    _check_free(destination)
    paths, stored = find_views(source, frame)
    state = _state(model, learnt, stored, joints)
    crops, images = _framed(paths, learnt.sizes)
    device = model.image_mean.device
    batched = model(images.to(device).movedim(-1, 1)[None] / 255, None if state is None else state.to(device))
    outputs = {name: each[0].cpu() for name, each in batched.items()}
    if not all(each.isfinite().all() for each in outputs.values()):
        raise RunError("The model's output is not finite. Try --precision fp32, or an earlier checkpoint.")
    if outputs["scale"].item() <= 0:
        log.warning(
            "The model's scale is negative, so the clouds lie behind the cameras. Train it for longer."
        )
    if not learnt.keypoints:
        outputs.pop("keypoint", None)

    masks = predicted_masks(outputs) if learnt.masks else {}
    points = merged_points(outputs, masks) * outputs["scale"]
    codes = coded(masks, images.shape[:3])
    kept = codes > 0 if masks else torch.ones_like(codes, dtype=torch.bool)
    if not kept.any():
        log.warning("The model sees no robot, object or table. --options masks=False keeps every pixel.")
    shared = scaled(outputs["camera_poses"][None], outputs["scale"])[0]
    poses = {
        "camera_to_robot": product(TURN.T, outputs["abs_pose"]),
        "camera_to_first": product(inverse(shared[:1]), shared),
    }
    if not learnt.robot_frame:
        del poses["camera_to_robot"]

    cameras = []
    with staged_output(
        destination
    ) as folder:  # Half a result would also keep the same command from running again.
        for view, (path, crop) in enumerate(zip(paths, crops, strict=True)):
            cloud = f"{VIEWS}/{view:02}_{path.stem}.ply"
            write_cloud(folder / cloud, *(each[view][kept[view]] for each in (points, images, codes)))
            own = {name: each[view].tolist() for name, each in poses.items()}
            cameras.append(
                {"image": path.name, "cloud": cloud} | _in_source_pixels(outputs, view, crop) | own
            )
        for name, pose in poses.items():
            write_cloud(folder / JOINED[name], moved(points, pose)[kept], images[kept], codes[kept])
        depth = depth_picture(points[..., 2], kept, points[kept][:, 2])
        _draw(folder / PICTURE, images, depth, masks, outputs)
        (folder / CAMERAS).write_text(json.dumps({"views": cameras}, indent=1) + "\n", encoding="utf-8")
    log.info("Wrote %s: %s points from %d views", destination, f"{int(kept.sum()):,}", len(paths))


def _check_free(destination: Path) -> None:
    if destination.is_file() or destination.suffix.lower() in (".ply", ".json", ".png"):
        raise UserError(f"There are several files to write, so -o must name a folder, and not {destination}.")
    for name in (CAMERAS, PICTURE, VIEWS, *JOINED.values()):
        if os.path.lexists(destination / name):
            raise UserError(f"{destination / name} exists, and would be replaced. Name a new folder.")


def _state(model: Robo3R, learnt: Learnt, stored: np.ndarray | None, joints: str | None) -> Tensor | None:
    values = stored if joints is None else read_joints(joints)
    if not (model.joints and learnt.joints):
        if joints is not None:
            log.warning("The joint values are not used: this model was trained without any.")
        return None
    if values is None:
        log.warning(
            "This model was trained with joint values, and does worse without. Give --options joints=..."
        )
        return None
    if len(values) != model.joints:
        raise UserError(
            f"The model takes {model.joints} joint values, and got {len(values)}: {values.tolist()[:20]}."
        )
    return torch.from_numpy(values).float()[None]


def _framed(paths: list[Path], sizes: list[Size]) -> tuple[list[Crop], Tensor]:
    """All at the size whose shape is nearest to the first picture's."""
    crops: list[Crop] = []
    images = []
    for image in map(read_picture, paths):
        misfits = {size: abs(math.log(size[0] * image.width / size[1] / image.height)) for size in sizes}
        size = crops[0].size if crops else min(sorted(sizes, reverse=True), key=misfits.__getitem__)
        crops.append(Crop.covering(image, size))
        images.append(np.asarray(crops[-1].picture(image)))
    return crops, torch.from_numpy(np.stack(images))


def _in_source_pixels(outputs: Outputs, view: int, crop: Crop) -> dict[str, Any]:
    back, shares = crop.undone(), outputs["camera_fxfycxcy"][view].numpy()
    intrinsics = back.intrinsics(shares * np.tile(crop.size[::-1], 2))
    found = dict(zip(("fx", "fy", "cx", "cy"), intrinsics.tolist(), strict=True))
    if "keypoint" in outputs:
        found["keypoints"] = back.pixels(outputs["keypoint"][view].numpy()).tolist()
    return found


def _draw(path: Path, images: Tensor, depth: Tensor, masks: dict[str, Tensor], outputs: Outputs) -> None:
    marked = keypoint_picture(images, outputs["keypoint"]) if "keypoint" in outputs else images
    columns = [marked, depth, mask_picture(images, masks)] if masks else [marked, depth]
    Image.fromarray(sheet(columns).contiguous().numpy()).save(path)
