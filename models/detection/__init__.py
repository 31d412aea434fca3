"""Temporal action detection: finds where each action starts and ends in an untrimmed video.

The models follow OpenTAD. ActionFormer and TriDet read precomputed features, and AdaTAD reads the frames.
Start with task.py.
"""

from ds_train.models.detection.data import datasets  # noqa: F401 (registers its classes)
from ds_train.models.detection.networks import (  # noqa: F401 (these register their classes)
    actionformer,
    backbone,
    detector,
    losses,
    tridet,
    videomae,
)
from ds_train.models.detection.networks.heads import ActionFormerHead, TriDetHead
from ds_train.models.detection.task import ActionDetection

__all__ = ["ActionDetection", "ActionFormerHead", "TriDetHead"]
