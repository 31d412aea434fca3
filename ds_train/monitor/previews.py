"""Writes a task's previews as PNG and MP4 files."""

from pathlib import Path

from PIL import Image
from torch import Tensor

from ds_train.data.video_writer import write_video
from ds_train.monitor.preview_files import FRAMES_PER_SECOND


def write_previews(previews: dict[str, Tensor], stem: Path) -> None:
    for name, preview in previews.items():
        stem.parent.mkdir(parents=True, exist_ok=True)
        if preview.ndim == 3:
            Image.fromarray(preview.cpu().contiguous().numpy()).save(f"{stem}_{name}.png")
        else:
            write_video(Path(f"{stem}_{name}.mp4"), preview, FRAMES_PER_SECOND)
