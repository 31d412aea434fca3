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
    """Projects a matrix with rows of unit length onto the rotations, in fp64.

    The usual way is an SVD. But torch's makes the host wait for the GPU, and its gradient divides by
    differences of singular values, which are 0 for a rotation.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        exact, identity = matrix.double(), torch.eye(3, dtype=torch.float64, device=matrix.device)
        # Horn's method: the rotation's quaternion is the leading eigenvector of a symmetric matrix (4, 4).
        # Its eigenvalues lie between -3 and 3, so adding 3 to the diagonal leaves none negative.
        trace, axis = _trace(exact), _skew_axis(exact).unsqueeze(-1)
        lower = torch.cat([axis, exact + exact.mT + (3 - trace) * identity], dim=-1)
        horn = torch.cat([torch.cat([3 + trace, axis.mT], dim=-1), lower], dim=-2)
        real, vector = _leading_eigenvector(horn).unsqueeze(-2).split([1, 3], dim=-1)
        crossing = torch.linalg.cross(identity.expand_as(exact), vector)
        rotation = (2 * real.square() - 1) * identity + 2 * (vector.mT * vector + real * crossing)
        ctx.save_for_backward(exact, rotation)
        return rotation.to(matrix.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        matrix, rotation = ctx.saved_tensors
        stretch = rotation.mT @ matrix
        # This symmetric matrix maps a small turn of the result to the change of the input that causes it.
        stiffness = _trace(stretch) * torch.eye(3, dtype=stretch.dtype, device=stretch.device) - stretch
        adjugate = torch.linalg.cross(stiffness.roll(-1, -2), stiffness.roll(-2, -2))
        # The bound keeps the inverse's eigenvalues below a million, where the nearest rotation is ambiguous.
        determinant = (_trace(stiffness @ adjugate) / 3).maximum(1e-6 * _trace(adjugate)).clamp(min=1e-12)
        turn = _skew_axis(rotation.mT @ gradient.double()).unsqueeze(-2) @ adjugate / determinant
        return torch.linalg.cross(rotation, turn).to(gradient.dtype)


def _trace(matrices: Tensor) -> Tensor:
    """Return the traces as (..., 1, 1)."""
    return matrices.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]


def _skew_axis(matrices: Tensor) -> Tensor:
    """Return the vector (..., 3) whose cross product is the multiplication by `matrices - matrices.mT`."""
    skew = matrices - matrices.mT
    return torch.stack([skew[..., 2, 1], skew[..., 0, 2], skew[..., 1, 0]], dim=-1)


def _leading_eigenvector(matrices: Tensor) -> Tensor:
    """Return a unit eigenvector of the largest eigenvalue, for positive semidefinite fp64 matrices (4, 4).

    They are raised to the power 2 ** 32, which leaves only that vector in each row. Dividing by the trace
    keeps the largest eigenvalue between 1/4 and 1, so that its 256th power is still in range.
    """
    for _ in range(4):
        matrices = torch.linalg.matrix_power(matrices / _trace(matrices), 256)
    longest = matrices.diagonal(dim1=-2, dim2=-1).argmax(-1)[..., None, None]
    return F.normalize((matrices / _trace(matrices)).take_along_dim(longest, dim=-2).squeeze(-2), dim=-1)
