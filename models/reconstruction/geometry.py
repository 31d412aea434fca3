"""Poses and points. A camera has x right, y down and z forward, and a pose is (4, 4), camera to world.

Products are sums of elementwise ones: autocast and TF32 would round a matrix product to three digits.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

TURN = torch.tensor([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
"""From the robot's axes (x forward, y left, z up) to a camera's. The model turns the robot's world so."""


def product(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


def pose_of(rotation: Tensor, translation: Tensor) -> Tensor:
    last_row = torch.eye(4, device=rotation.device, dtype=rotation.dtype)[3:]
    top = torch.cat([rotation, translation.unsqueeze(-1)], dim=-1)
    return torch.cat([top, last_row.expand(*top.shape[:-2], 1, 4)], dim=-2)


def inverse(poses: Tensor) -> Tensor:
    back = poses[..., :3, :3].mT
    return pose_of(back, -product(back, poses[..., :3, 3:]).squeeze(-1))


def scaled(poses: Tensor, factor: Tensor) -> Tensor:
    """(B, N, 4, 4) with each sample's translations times its factor."""
    return pose_of(poses[..., :3, :3], poses[..., :3, 3] * factor.view(-1, 1, 1))


def relative(poses: Tensor) -> Tensor:
    """(B, N, 4, 4) to those of all N (N - 1) ordered pairs of views."""
    views, device = poses.shape[1], poses.device
    first = torch.arange(views, device=device).repeat_interleave(views - 1)
    second = (first + torch.arange(1, views, device=device).repeat(views)) % views
    return product(inverse(poses)[:, first], poses[:, second])


def moved(points: Tensor, poses: Tensor) -> Tensor:
    """Point maps (..., H, W, 3) in the frame that their poses (..., 4, 4) lead to."""
    poses = poses[..., None, None, :3, :]
    return sum((poses[..., axis] * points[..., axis, None] for axis in range(3)), poses[..., 3])


def unprojected(depth: Tensor, intrinsics: Tensor) -> Tensor:
    """Depth (..., H, W) and fx, fy, cx, cy (..., 4) to points. Pixel centres lie at whole numbers."""
    fx, fy, cx, cy = intrinsics[..., None, None].unbind(-3)
    rows, columns = (torch.arange(side, device=depth.device) for side in depth.shape[-2:])
    return torch.stack([depth * (columns - cx) / fx, depth * (rows[:, None] - cy) / fy, depth], dim=-1)


def angle_between(poses: Tensor, others: Tensor) -> Tensor:
    """Of their rotations, in radians. The clamp keeps the gradient finite, and gives 0.0014 at least."""
    trace = (poses[..., :3, :3] * others[..., :3, :3]).sum((-1, -2))
    return ((trace - 1) / 2).clamp(-1 + 1e-6, 1 - 1e-6).acos()


def rotation_from(numbers: Tensor) -> Tensor:
    """(..., 9) to the rotation nearest to the matrix of their three normalised rows."""
    return _NearestRotation.apply(F.normalize(numbers.unflatten(-1, (3, 3)), dim=-1))


class _NearestRotation(torch.autograd.Function):
    """The gradient of torch's SVD divides by differences of singular values, which are 0 for a rotation."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        # The SVD raises on NaN. Passed on instead, it makes the loop skip the step.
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
