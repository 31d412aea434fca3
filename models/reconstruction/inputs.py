"""What `predict` is given: pictures of one moment, and perhaps the robot's joint values."""

import re
from pathlib import Path

import numpy as np

from ds_train.data.media.frame_folder import is_picture, opened_picture
from ds_train.errors import UserError, joined_with_or
from ds_train.models.reconstruction.data.dataset import MAX_VIEWS
from ds_train.models.reconstruction.data.scene import Scene, read_array


def find_views(source: Path, frame: int | None) -> tuple[list[Path], np.ndarray | None]:
    """A picture, a folder of them, or a frame of a scene, which may bring its joint values."""
    if source.is_dir() and (scene := Scene(source)).has("rgb"):
        frames = scene.frames()
        if (frame := frames[0] if frame is None else frame) not in frames:
            raise UserError(
                f"{source} has no frame {frame}. Its frames run from {frames[0]} to {frames[-1]}."
            )
        paths = [path for numbers, path in sorted(scene.files("rgb").items()) if numbers[0] == frame]
        return _checked(source, paths), scene.joints(frame)
    if frame is not None:
        raise UserError(
            f"The option {frame=} is for a scene's folder, and {source} has no rgb/ with pictures."
        )
    if source.name == "rgb" and (scene := Scene(source.parent)).has("rgb") and scene.frames()[1:]:
        raise UserError(
            f"{source} shows several moments. Name {source.parent}, and choose with --options frame=N."
        )
    paths = list(source.iterdir()) if source.is_dir() else [source]
    return _checked(source, sorted((path for path in paths if is_picture(path.name)), key=_natural)), None


def _natural(path: Path) -> str:
    """2.png goes before 10.png."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), path.name.lower()) + path.name


def _checked(source: Path, paths: list[Path]) -> list[Path]:
    if not paths:
        kinds = joined_with_or(["a picture", "a folder with one for each view", "a scene's folder"])
        raise UserError(f"{source} gives no picture. Name {kinds}.")
    if len(paths) > MAX_VIEWS:
        raise UserError(f"{source} has {len(paths)} views, and the limit is {MAX_VIEWS}. Give it fewer.")
    for path in paths:
        with opened_picture(path) as picture:
            if picture.mode.startswith("I"):
                raise UserError(f"{path} is 16-bit grey, as depth is. Give the colour pictures alone.")
    return paths


def read_joints(text: str) -> np.ndarray:
    """A NumPy file, or the numbers themselves."""
    if text.lower().endswith(".npy"):
        values = read_array(Path(text).expanduser()).ravel()
    else:
        try:
            values = np.array([float(each) for each in re.findall(r"[^\s,;()\[\]]+", text)])
        except ValueError:
            raise UserError(
                f"joints={text!r}: expected a .npy file, or numbers such as 0.1,-0.5,0."
            ) from None
    if not np.isfinite(values).all():
        raise UserError(f"joints={text!r} has a value that is not finite.")
    return values
