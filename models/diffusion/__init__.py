"""Residual video diffusion (Yang, Srivastava and Mandt, arXiv 2203.09481): forecasts frame by frame."""

from ds_train.models.diffusion import original  # noqa: F401 (registers the format)
from ds_train.models.diffusion.rvd import RVD
from ds_train.models.diffusion.task import VideoDiffusion

__all__ = ["RVD", "VideoDiffusion"]
