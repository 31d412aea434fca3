"""Temporal action detection after OpenTAD: ActionFormer, TriDet and end-to-end AdaTAD."""

from ds_train.models.detection.data import datasets
from ds_train.models.detection.networks import actionformer, backbone, detector, losses, tridet, videomae
from ds_train.models.detection.networks.heads import ActionFormerHead, TriDetHead
from ds_train.models.detection.task import ActionDetection

__all__ = ["ActionDetection", "ActionFormerHead", "TriDetHead"]
_REGISTERING = datasets, actionformer, backbone, detector, losses, tridet, videomae
