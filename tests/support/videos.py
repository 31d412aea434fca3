"""Generated videos in which each frame shows its own index. manifest.json describes the pattern."""

import json

import torch
import torch.nn.functional as F

from tests.support.jobs import ROOT

FOLDER = ROOT / "tests/data/videos"
FILES = json.loads((FOLDER / "manifest.json").read_text(encoding="utf-8"))["files"]
BUNNY = ROOT / "ds_configs/footage/bigbuckbunny_256p.mp4"


def cells(frames):
    """The colour at the centre of each of the 4x8 cells: (T, 4, 8, 3)."""
    thirds = F.adaptive_avg_pool2d(frames.permute(0, 3, 1, 2).float(), (12, 24))
    return thirds[:, :, 1::3, 1::3].permute(0, 2, 3, 1)


def shown_indices(frames):
    white = cells(frames).mean(dim=-1) > 128
    assert white[:, 0, 0].all() and not white[:, 0, 1:].any(), "not upright"
    assert (white[:, 1] != white[:, 2]).all(), "garbled"
    return (white[:, 1] * 2 ** torch.arange(7, -1, -1)).sum(dim=1).tolist()
