"""Generate and read videos in which each frame shows its own index. manifest.json describes the pattern."""

import json
from fractions import Fraction

import av
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from tests.support.jobs import ROOT

FOLDER = ROOT / "tests/data/videos"
FILES = json.loads((FOLDER / "manifest.json").read_text(encoding="utf-8"))["files"]
AWKWARD = ROOT / "tests/data/awkward"
"""This folder holds generated recordings that a plain decoder and a player show differently."""
BUNNY = ROOT / "ds_configs/footage/bigbuckbunny_256p.mp4"
COLOURS = np.repeat([[200, 30, 30], [30, 200, 30], [30, 30, 200], [100, 100, 100]], 2, axis=0)


def pattern(index, height=64, width=96):
    grid = np.zeros((4, 8, 3), np.uint8)
    grid[0, 0], grid[3] = 255, COLOURS
    grid[1] = 255 * np.unpackbits(np.uint8([index % 256]))[:, None]
    grid[2] = 255 - grid[1]
    return grid.repeat(height // 4, axis=0).repeat(width // 8, axis=1)


def encode(path, pictures=40, codec="h264", pix_fmt="yuv420p", *, ticks=None, tune=None, **options):
    """Write a video with PyAV alone, and return its path.

    `pictures` holds the frames, or is the number of patterns to draw. `ticks` are their times in 1/25 s.
    """
    pictures = list(map(pattern, range(pictures)) if isinstance(pictures, int) else pictures)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=25, options={k: str(v) for k, v in options.items()})
        stream.height, stream.width, stream.pix_fmt = *pictures[0].shape[:2], pix_fmt
        if tune:
            tune(stream)
        for tick, picture in zip(ticks or range(len(pictures)), pictures, strict=True):
            layout = "rgba" if picture.shape[2] == 4 else "rgb24" if picture.dtype == np.uint8 else "rgb48le"
            frame = av.VideoFrame.from_ndarray(picture, layout)
            frame = frame.reformat(format=pix_fmt, threads=1)
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def frame_folder(folder, count=12, name="{}.png"):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        Image.fromarray(pattern(index)).save(folder / name.format(index))
    return folder


def cells(frames):
    """Return the colour at the centre of each of the 4x8 cells, with shape (T, 4, 8, 3)."""
    thirds = F.adaptive_avg_pool2d(frames.permute(0, 3, 1, 2).float(), (12, 24))
    return thirds[:, :, 1::3, 1::3].permute(0, 2, 3, 1)


def shown_indices(frames):
    white = cells(frames).mean(dim=-1) > 128
    assert white[:, 0, 0].all() and not white[:, 0, 1:].any(), "not upright"
    assert (white[:, 1] != white[:, 2]).all(), "garbled"
    return (white[:, 1] * 2 ** torch.arange(7, -1, -1)).sum(dim=1).tolist()
