"""Finds the previews in a run's folder."""

import re
from pathlib import Path
from typing import NamedTuple

FRAMES_PER_SECOND = 12
_NAME = re.compile(r"step_(\d+)_((?:val|test)(?:_ema)?)_(\d+)_(.+)\.(png|mp4)", re.DOTALL)


class Preview(NamedTuple):
    step: int
    tag: str
    """The same at every step, such as "val_previews/frames_0"."""
    path: Path

    @property
    def is_video(self) -> bool:
        return self.path.suffix == ".mp4"


def previews_at(run: Path, step: int | None = None) -> list[Preview]:
    """Of one step, or of all."""
    paths = (run / "previews").glob("step_*" if step is None else f"step_{step:08d}_*")
    found = [(match, path) for path in paths if (match := _NAME.fullmatch(path.name))]
    return sorted(
        Preview(int(name[1]), f"{name[2]}_previews/{name[4]}_{name[3]}", path) for name, path in found
    )
