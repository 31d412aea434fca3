"""Transforms camera poses and 3D points.

A camera has x right, y down and z forward. A pose is a matrix (4, 4) from camera to world coordinates.
Matrices are multiplied elementwise and summed, since autocast and TF32 would round `@` to three digits.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ROBOT_TO_CAMERA_AXES = torch.tensor([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
"""Converts the robot's axes (x forward, y left, z up) to a camera's.

The model's world is the robot's frame after this conversion.
"""


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` at the inputs' full precision."""
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


def make_pose(rotation: Tensor, translation: Tensor) -> Tensor:
    """Assemble poses (..., 4, 4) from rotations (..., 3, 3) and translations (..., 3)."""
    last_row = torch.eye(4, device=rotation.device, dtype=rotation.dtype)[3:]
    top = torch.cat([rotation, translation.unsqueeze(-1)], dim=-1)
    return torch.cat([top, last_row.expand(*top.shape[:-2], 1, 4)], dim=-2)


def inverse(poses: Tensor) -> Tensor:
    rotation = poses[..., :3, :3].mT
    return make_pose(rotation, -matmul(rotation, poses[..., :3, 3:]).squeeze(-1))


def scale_translations(poses: Tensor, factor: Tensor) -> Tensor:
    """Multiply the translations of poses (B, N, 4, 4) by each sample's factor (B,)."""
    return make_pose(poses[..., :3, :3], poses[..., :3, 3] * factor.view(-1, 1, 1))


def relative_poses(poses: Tensor) -> Tensor:
    """Return the relative poses of all N (N - 1) ordered pairs of views, from poses (B, N, 4, 4)."""
    views, device = poses.shape[1], poses.device
    first = torch.arange(views, device=device).repeat_interleave(views - 1)
    second = (first + torch.arange(1, views, device=device).repeat(views)) % views
    return matmul(inverse(poses)[:, first], poses[:, second])


def transform_points(points: Tensor, poses: Tensor) -> Tensor:
    """Apply poses (..., 4, 4) to point maps (..., H, W, 3), which hold one 3D point for each pixel."""
    poses = poses[..., None, None, :3, :]
    return sum((poses[..., axis] * points[..., axis, None] for axis in range(3)), poses[..., 3])


def unproject(depth: Tensor, intrinsics: Tensor) -> Tensor:
    """Turn depth (..., H, W) into points (..., H, W, 3) in the camera's coordinates.

    `intrinsics` (..., 4) holds fx, fy, cx and cy. Pixel centres lie at whole numbers.
    """
    fx, fy, cx, cy = intrinsics[..., None, None].unbind(-3)
    rows, columns = (torch.arange(side, device=depth.device) for side in depth.shape[-2:])
    return torch.stack([depth * (columns - cx) / fx, depth * (rows[:, None] - cy) / fy, depth], dim=-1)


def angle_between(poses: Tensor, others: Tensor) -> Tensor:
    """Return the angle between two poses' rotations, in radians.

    The clamp keeps the gradient finite, and means that the angle is at least 0.0014.
    """
    trace = (poses[..., :3, :3] * others[..., :3, :3]).sum((-1, -2))
    return ((trace - 1) / 2).clamp(-1 + 1e-6, 1 - 1e-6).acos()


def nearest_rotation(numbers: Tensor) -> Tensor:
    """Read (..., 9) as three rows, normalise each, and return the rotation nearest to that matrix."""
    return _NearestRotation.apply(F.normalize(numbers.unflatten(-1, (3, 3)), dim=-1))


class _NearestRotation(torch.autograd.Function):
    """Projects a matrix onto the rotations by SVD, with a backward pass of its own.

    The gradient of torch's SVD divides by differences of singular values, which are 0 for a rotation.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        # The SVD raises on NaN. So NaN is removed here and restored by `0 * matrix` below, which makes the
        # training loop skip the step.
        u, values, vt = torch.linalg.svd(matrix.double().nan_to_num())
        signs = torch.ones_like(values)
        signs[..., 2] = torch.linalg.det(u @ vt).sign()
        u, values = u * signs.unsqueeze(-2), values * signs
        ctx.save_for_backward(u, values, vt)
        return (u @ vt).to(matrix.dtype) + 0 * matrix

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        u, values, vt = ctx.saved_tensors
        inner = u.mT @ gradient.double() @ vt.mT
        sums = (values.unsqueeze(-1) + values.unsqueeze(-2)).clamp(min=1e-6)
        return (u @ ((inner - inner.mT) / sums) @ vt).to(gradient.dtype)
