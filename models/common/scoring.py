"""Computes the validation metrics that the video families share: PSNR, SSIM and, optionally, LPIPS.

They are the peak signal-to-noise ratio, the structural similarity, and a learnt perceptual distance. The
argument `lpips` is the network for that distance, or None to do without.
"""

import logging
from typing import Literal

from einops import rearrange
from torch import Tensor, nn

from ds_train.models.common import quality
from ds_train.models.common.sizes import check_smallest_side
from ds_train.task import Record

log = logging.getLogger(__name__)


def picture_metrics(lpips: nn.Module | None) -> dict[str, Literal["min", "max"]]:
    """Return the metrics' names and whether lower or higher is better, for `Task.metrics`."""
    return {"psnr": "max", "ssim": "max"} if lpips is None else {"psnr": "max", "ssim": "max", "lpips": "min"}


def picture_scores(truth: Tensor, output: Tensor, lpips: nn.Module | None) -> dict[str, Tensor]:
    """Return each metric with one value per clip. Both videos are (B, C, T, H, W) in [-1, 1]."""
    pair = (truth + 1) / 2, (output + 1) / 2
    scores = {"psnr": quality.psnr(*pair), "ssim": quality.ssim(*pair)}
    return scores if lpips is None else scores | {"lpips": frame_distances(lpips, truth, output).mean(dim=1)}


def frame_distances(distance: nn.Module, truth: Tensor, output: Tensor) -> Tensor:
    """Apply a distance between RGB pictures to every frame of two videos (B, C, T, H, W). Return (B, T)."""
    pictures = (rearrange(clip, "b c t h w -> (b t) c h w").expand(-1, 3, -1, -1) for clip in (truth, output))
    return distance(*pictures).reshape(len(truth), -1)


def records_per_clip(scores: dict[str, Tensor]) -> list[Record]:
    """Split a batch's scores, each (B,), into one record for each clip."""
    return [dict(zip(scores, values, strict=True)) for values in zip(*scores.values(), strict=True)]


def check_scorable(height: int, width: int, lpips: nn.Module | None) -> None:
    """Raise `UserError` if the frames are too small for LPIPS or SSIM. Log a note if LPIPS is off."""
    if lpips is None:
        log.info("LPIPS is off in validation. task.lpips_metric turns it on, and needs a download.")
    check_smallest_side("LPIPS", height, width, getattr(lpips, "smallest_side", 0))
    check_smallest_side("SSIM", height, width, quality.SSIM_WINDOW)
