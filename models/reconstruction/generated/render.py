"""Casts a ray through the centre of each pixel, so depth and masks are exact."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Solid:
    """A cube or a ball of radius 1, stretched, turned and moved."""

    code: int
    colour: np.ndarray
    centre: np.ndarray
    axes: np.ndarray
    """(3, 3), whose columns are its half axes."""
    is_round: bool

    def hit(self, origin: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For rays (3, pixels): how many of its lengths each goes, or inf, and the unit normal there."""
        back = np.linalg.inv(self.axes)
        start, way = (back @ (origin - self.centre))[:, None], back @ rays
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.is_round:
                a, b = (way * way).sum(0), (way * start).sum(0)
                reach = (-b - np.sqrt(b * b - a * ((start * start).sum() - 1))) / a
                normal = start + reach * way
            else:
                enter, leave = (-np.sign(way) - start) / way, (np.sign(way) - start) / way
                reach = np.where(enter.max(0) < leave.min(0), enter.max(0), np.nan)
                normal = -np.sign(way) * (enter == reach)
            normal = back.T @ normal
            return np.where(reach > 0, reach, np.inf), normal / np.linalg.norm(normal, axis=0)


@dataclass(frozen=True)
class Camera:
    """In the robot's axes: it looks along its x, with y to the left and z up."""

    pose: np.ndarray
    focal: float
    height: int
    width: int

    @property
    def centre(self) -> np.ndarray:
        return (np.array([self.width, self.height]) - 1) / 2

    def project(self, points: np.ndarray) -> np.ndarray:
        own = (points - self.pose[:3, 3]) @ self.pose[:3, :3]
        return self.centre - self.focal * own[:, 1:] / own[:, :1]

    def render(
        self, solids: Sequence[Solid], light: np.ndarray, background: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Colours in 0..1, depth in metres, and each pixel's code. The last two are 0 in the background."""
        pixels = np.indices((self.height, self.width)).reshape(2, -1)[::-1]
        sideways = (self.centre[:, None] - pixels) / self.focal
        rays = self.pose[:3, :3] @ np.vstack([np.ones(pixels.shape[1]), sideways])
        depth, codes = np.full(pixels.shape[1], np.inf), np.zeros(pixels.shape[1], np.uint8)
        colours = np.tile(background, (len(depth), 1))
        for solid in solids:
            reach, normals = solid.hit(self.pose[:3, 3], rays)
            nearer = reach < depth
            depth[nearer], codes[nearer] = reach[nearer], solid.code
            colours[nearer] = solid.colour * (0.6 + 0.4 * light @ normals[:, nearer])[:, None]
        size = self.height, self.width
        return colours.reshape(*size, 3), np.where(codes, depth, 0).reshape(size), codes.reshape(size)
