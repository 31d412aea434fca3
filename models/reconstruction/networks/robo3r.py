"""Robo3R: metric points, poses, masks and keypoints from a few pictures of a robot's table."""

from collections.abc import Iterable
from typing import Annotated

import torch
from einops import rearrange
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ds_train.errors import UserError
from ds_train.models.common.sizes import check_sides
from ds_train.models.reconstruction.geometry import moved, pose_of, rotation_from
from ds_train.models.reconstruction.networks.blocks import Block, patch_angles, with_unturned
from ds_train.models.reconstruction.networks.encoders import ImageEncoder, StateEncoder
from ds_train.models.reconstruction.networks.heads import (
    CameraHead,
    DenseHead,
    PointHead,
    SoftPeak,
    small_mlp,
)
from ds_train.models.reconstruction.parts import PARTS
from ds_train.registry import MODELS

Outputs = dict[str, Tensor]


class Branch(nn.Module):
    def __init__(self, width: int, blocks: Iterable[Block], outputs: int) -> None:
        super().__init__()
        self.projects = nn.Linear(2 * width, width)
        self.blocks = nn.ModuleList(blocks)
        self.linear_out = nn.Linear(width, outputs)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        x = self.projects(x).float()
        for block in self.blocks:
            x = block(x, angles)
        return self.linear_out(x)


@MODELS.register_module()
class Robo3R(nn.Module):
    """Every layer runs on every batch, whatever its views and labels, so ZeRO-3's ranks stay in step."""

    image_mean: Tensor
    image_std: Tensor

    def __init__(
        self,
        width: PositiveInt = 1024,
        num_heads: PositiveInt = 16,
        encoder_depth: PositiveInt = 24,
        trunk_depth: Annotated[int, Field(ge=2)] = 36,
        branch_depth: NonNegativeInt = 5,
        camera_width: PositiveInt = 512,
        patch_size: PositiveInt = 14,
        encoder_image_size: PositiveInt = 518,
        encoder_registers: NonNegativeInt = 4,
        encoder_antialias: bool | None = None,
        trunk_registers: PositiveInt = 5,
        mlp_ratio: PositiveFloat = 4,
        rope_base: PositiveFloat = 100,
        fuse_robot_state: bool = True,
        state_dim: PositiveInt = 9,
        state_hidden: tuple[PositiveInt, ...] = (128, 256, 512),
        num_keypoints: NonNegativeInt = 8,
        part_masks: bool = True,
    ) -> None:
        super().__init__()
        if width % (4 * num_heads):
            raise UserError(f"width={width} must be a multiple of 4 times num_heads={num_heads}.")
        if encoder_image_size % patch_size:
            raise UserError(f"encoder_image_size={encoder_image_size} must be a multiple of {patch_size=}.")
        self.patch_size, self.num_heads, self.rope_base = patch_size, num_heads, rope_base
        self.joints, self.keypoints = state_dim if fuse_robot_state else 0, num_keypoints
        self.parts = PARTS if part_masks else ()
        self.register_buffer("image_mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1))
        self.register_buffer("image_std", torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1))
        sizes = width, num_heads, mlp_ratio

        def branch(outputs: int) -> Branch:
            return Branch(width, (Block(*sizes) for _ in range(branch_depth)), outputs)

        self.encoder = ImageEncoder(
            *sizes,
            depth=encoder_depth,
            patch_size=patch_size,
            grid=encoder_image_size // patch_size,
            registers=encoder_registers,
            # The DINOv2 models with registers were trained with it, and the others without.
            antialias=encoder_registers > 0 if encoder_antialias is None else encoder_antialias,
        )
        if self.joints:
            self.robot_qpos_encoder = StateEncoder([state_dim, *state_hidden, width])
        self.register_token = nn.Parameter(1e-6 * torch.randn(1, 1, trunk_registers, width))
        self.camera_token = nn.Parameter(1e-6 * torch.randn(1, 1, width))
        self.scale_token = nn.Parameter(1e-6 * torch.randn(1, 1, width))
        self.decoder = nn.ModuleList(Block(*sizes, gain=0.01, qk_norm=True) for _ in range(trunk_depth))
        self.point_decoder, self.point_head = branch(width), PointHead(width, patch_size)
        self.camera_decoder, self.camera_head = branch(camera_width), CameraHead(camera_width)
        self.scale_head = small_mlp(width, 1)
        self.camera_intrinsics_head = small_mlp(width, 4)
        self.abs_pose_head = small_mlp(width, 12)
        if self.parts or self.keypoints:
            self.keypoint_map_decoder = branch(width)
        for part in self.parts:
            self.add_module(f"{part}_point_head", PointHead(width, patch_size))
            self.add_module(f"{part}_mask_head", DenseHead(width, 1, patch_size))
        if self.keypoints:
            self.keypoint_map_head = DenseHead(width, num_keypoints, patch_size)
            self.robot_keypoint_spatial_softmax = SoftPeak(num_keypoints)

    def forward(self, images: Tensor, joints: Tensor | None = None) -> Outputs:
        """RGB in 0..1, (B, N, 3, H, W). Joint values are (B, J) or (B, N, J), and NaN where unknown."""
        samples, views, _, height, width = images.shape
        check_sides("Robo3R", height, width, self.patch_size)
        rows, columns = height // self.patch_size, width // self.patch_size
        patches = self.encoder((images.flatten(0, 1) - self.image_mean) / self.image_std)
        patches = patches.unflatten(0, (samples, views))
        if self.joints and joints is not None:
            joints = joints.reshape(samples, -1, 1, joints.shape[-1])
            known = joints.isfinite().all(-1, keepdim=True)
            patches = patches + known * self.robot_qpos_encoder(joints.where(known, 0))

        registers, head_size = self.register_token.shape[2], patches.shape[-1] // self.num_heads
        angles = with_unturned(
            registers, patch_angles(rows, columns, head_size, self.rope_base, images.device)
        )
        trunk, camera_token, scale_token = self._trunk(patches, angles)

        def through(branch: Branch) -> Tensor:
            return branch(trunk, angles)[:, registers:].reshape(samples, views, rows, columns, -1)

        for_points = through(self.point_decoder)
        translation, rotation = self.abs_pose_head(camera_token).split([3, 9], dim=-1)
        outputs = {
            "local_points": self.point_head(for_points),
            "camera_poses": self.camera_head(through(self.camera_decoder)),
            "scale": self.scale_head(scale_token),
            "abs_pose": pose_of(rotation_from(rotation), translation),
            "camera_fxfycxcy": self.camera_intrinsics_head(camera_token),
        }
        outputs["points"] = moved(outputs["local_points"], outputs["camera_poses"])
        if self.parts or self.keypoints:
            for_labels = through(self.keypoint_map_decoder)
        for part in self.parts:
            outputs[f"{part}_point"] = self.get_submodule(f"{part}_point_head")(for_points)
            outputs[f"{part}_mask"] = self.get_submodule(f"{part}_mask_head")(for_labels)[..., 0].sigmoid()
        if self.keypoints:
            outputs["keypoint_map"] = self.keypoint_map_head(for_labels).sigmoid()
            outputs["keypoint"] = self.robot_keypoint_spatial_softmax(outputs["keypoint_map"])
        return outputs

    def _trunk(self, patches: Tensor, angles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Attends in turn within each view, with its camera token, and over all, with the scale token."""
        samples, views = patches.shape[:2]
        x = torch.cat([self.register_token.float().expand(samples, views, -1, -1), patches], dim=2)
        x = before = x.flatten(0, 1)
        camera = self.camera_token.float().expand(samples * views, -1, -1)
        scale = self.scale_token.float().expand(samples, -1, -1)
        in_view, in_sample = with_unturned(1, angles), with_unturned(1, angles.repeat(views, 1, 1))
        for number, block in enumerate(self.decoder):
            before = x
            if number % 2 == 0:
                y = block(torch.cat([camera, x], dim=1), in_view)
                camera, x = y[:, :1], y[:, 1:]
            else:
                y = block(
                    torch.cat([scale, rearrange(x, "(b n) l d -> b (n l) d", n=views)], dim=1), in_sample
                )
                scale, x = y[:, :1], rearrange(y[:, 1:], "b (n l) d -> (b n) l d", n=views)
        return torch.cat([before, x], dim=-1), camera.reshape(samples, views, -1), scale
