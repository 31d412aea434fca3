"""Finds and checks the inputs of `predict`: pictures of one moment, and the robot's joint values."""

import re
from pathlib import Path

import numpy as np

from ds_train.data.media.frame_folder import is_picture, opened_picture
from ds_train.errors import UserError
from ds_train.models.reconstruction.data.dataset import MAX_VIEWS
from ds_train.models.reconstruction.data.scene import Scene, read_array


def find_views(source: Path, frame: int | None) -> tuple[list[Path], np.ndarray | None]:
    """Return the picture of each view, and the joint values if `source` is a scene that has them.

    `source` is a picture, a folder with one picture for each view, or a scene's folder. `frame` chooses the
    moment in a scene, and defaults to the first.
    """
    if source.is_dir() and (scene := Scene(source)).has("rgb"):
        frames = scene.frames()
        frame = frames[0] if frame is None else frame
        if frame not in frames:
            raise UserError(f"{source} has no frame {frame}. Its frames are {frames[0]} to {frames[-1]}.")
        paths = [path for numbers, path in sorted(scene.files("rgb").items()) if numbers[0] == frame]
        return _checked_views(source, paths), scene.joints(frame)
    if frame is not None:
        raise UserError(f"The option {frame=} needs a scene's folder, and {source} has no pictures in rgb/.")
    if source.name == "rgb" and (scene := Scene(source.parent)).has("rgb") and scene.frames()[1:]:
        raise UserError(
            f"{source} shows several moments. Name {source.parent}, and choose with --options frame=N."
        )
    paths = list(source.iterdir()) if source.is_dir() else [source]
    pictures = [path for path in paths if is_picture(path.name)]
    return _checked_views(source, sorted(pictures, key=_natural_sort_key)), None


def _natural_sort_key(path: Path) -> str:
    """Return a sort key that puts 2.png before 10.png."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), path.name.lower()) + path.name


def _checked_views(source: Path, paths: list[Path]) -> list[Path]:
    """Return `paths`, or raise `UserError` if there are none, too many, or a depth map among them."""
    if not paths:
        raise UserError(f"{source} gives no picture. Name a picture, a folder of views or a scene's folder.")
    if len(paths) > MAX_VIEWS:
        raise UserError(f"{source} has {len(paths)} views, and the limit is {MAX_VIEWS}. Give it fewer.")
    for path in paths:
        with opened_picture(path) as picture:
            if picture.mode.startswith("I"):
                raise UserError(f"{path} is 16-bit grey, as depth is. Give the colour pictures alone.")
    return paths


def read_joints(text: str) -> np.ndarray:
    """Read joint values from `text`, which is the path of a .npy file or a list of numbers."""
    if text.lower().endswith(".npy"):
        values = read_array(Path(text).expanduser()).ravel()
    else:
        try:
            # Spaces, commas, semicolons and brackets all separate numbers.
            values = np.array([float(number) for number in re.findall(r"[^\s,;()\[\]]+", text)])
        except ValueError:
            raise UserError(
                f"joints={text!r}: expected a .npy file, or numbers such as 0.1,-0.5,0."
            ) from None
    if not np.isfinite(values).all():
        raise UserError(f"joints={text!r} has a value that is not finite.")
    return values
