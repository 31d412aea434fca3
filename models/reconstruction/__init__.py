"""Robo3R: multi-view 3D reconstruction of a robot's table, in metres."""

from ds_train.models.reconstruction.data.dataset import RobotScenes
from ds_train.models.reconstruction.generated.scenes import write_scenes
from ds_train.models.reconstruction.networks.robo3r import Robo3R
from ds_train.models.reconstruction.task import Reconstruction

__all__ = ["Reconstruction", "Robo3R", "RobotScenes", "write_scenes"]
