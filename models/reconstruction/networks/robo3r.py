"""Defines Robo3R, which predicts points in metres, poses, masks and keypoints from a few pictures."""

from collections.abc import Iterable
from typing import Annotated

import torch
from einops import rearrange
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ds_train.errors import UserError
from ds_train.models.common.sizes import check_sides
from ds_train.models.reconstruction.geometry import make_pose, nearest_rotation, transform_points
from ds_train.models.reconstruction.networks.blocks import (
    Block,
    learnt_tokens,
    prepend_zero_angles,
    rope_angles,
)
from ds_train.models.reconstruction.networks.encoders import ImageEncoder, StateEncoder
from ds_train.models.reconstruction.networks.heads import (
    CameraHead,
    DenseHead,
    PointHead,
    SoftArgmax,
    small_mlp,
)
from ds_train.models.reconstruction.parts import PARTS
from ds_train.registry import MODELS

Outputs = dict[str, Tensor]
"""The model's outputs by name: "local_points", "camera_poses", "scale" and the others that `forward` sets."""


class Branch(nn.Module):
    """A short transformer that runs on each view, between the trunk and some of the heads."""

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
    """An image encoder, a transformer trunk that mixes the views, and branches with heads for each output.

    Every layer runs on every batch, whatever its views and labels, so that ZeRO-3's ranks gather the same
    parameters in the same order. Registers are extra tokens that stand for no patch, and `rope_base` sets
    the frequencies of the rotary position embedding. docs/reconstruction.md lists the arguments and outputs.
    """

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
        # These are ImageNet's statistics, with which DINOv2 was trained.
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
            # The DINOv2 models with registers were trained with antialiasing, and the others without.
            antialias=encoder_registers > 0 if encoder_antialias is None else encoder_antialias,
        )
        if self.joints:
            self.robot_qpos_encoder = StateEncoder([state_dim, *state_hidden, width])
        self.register_token = learnt_tokens(1, 1, trunk_registers, width)
        self.camera_token = learnt_tokens(1, 1, width)
        self.scale_token = learnt_tokens(1, 1, width)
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
            self.robot_keypoint_spatial_softmax = SoftArgmax(num_keypoints)

    def forward(self, images: Tensor, joints: Tensor | None = None) -> Outputs:
        """Return the outputs by name, for N views of B samples: RGB in [0, 1], as (B, N, 3, H, W).

        Joint values are (B, J) or (B, N, J), and NaN where they are unknown.
        """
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
        angles = rope_angles(rows, columns, head_size, self.rope_base, images.device)
        angles = prepend_zero_angles(registers, angles)
        trunk, camera_token, scale_token = self._trunk(patches, angles)

        def run_branch(branch: Branch) -> Tensor:
            return branch(trunk, angles)[:, registers:].reshape(samples, views, rows, columns, -1)

        point_features = run_branch(self.point_decoder)
        translation, rotation = self.abs_pose_head(camera_token).split([3, 9], dim=-1)
        outputs = {
            "local_points": self.point_head(point_features),
            "camera_poses": self.camera_head(run_branch(self.camera_decoder)),
            "scale": self.scale_head(scale_token),
            "abs_pose": make_pose(nearest_rotation(rotation), translation),
            "camera_fxfycxcy": self.camera_intrinsics_head(camera_token),
        }
        outputs["points"] = transform_points(outputs["local_points"], outputs["camera_poses"])
        if self.parts or self.keypoints:
            label_features = run_branch(self.keypoint_map_decoder)
        for part in self.parts:
            outputs[f"{part}_point"] = self.get_submodule(f"{part}_point_head")(point_features)
            mask_logits = self.get_submodule(f"{part}_mask_head")(label_features)
            outputs[f"{part}_mask"] = mask_logits[..., 0].sigmoid()
        if self.keypoints:
            outputs["keypoint_map"] = self.keypoint_map_head(label_features).sigmoid()
            outputs["keypoint"] = self.robot_keypoint_spatial_softmax(outputs["keypoint_map"])
        return outputs

    def _trunk(self, patches: Tensor, angles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Run the trunk, and return its features, each view's camera token and each sample's scale token.

        The blocks alternate between attending within each view, joined by its camera token, and over all
        views, joined by the scale token. The features are the last two blocks' outputs side by side.
        """
        samples, views = patches.shape[:2]
        x = torch.cat([self.register_token.float().expand(samples, views, -1, -1), patches], dim=2)
        x = previous = x.flatten(0, 1)
        camera = self.camera_token.float().expand(samples * views, -1, -1)
        scale = self.scale_token.float().expand(samples, -1, -1)
        view_angles = prepend_zero_angles(1, angles)
        sample_angles = prepend_zero_angles(1, angles.repeat(views, 1, 1))
        for number, block in enumerate(self.decoder):
            previous = x
            if number % 2 == 0:
                y = block(torch.cat([camera, x], dim=1), view_angles)
                camera, x = y[:, :1], y[:, 1:]
            else:
                all_views = rearrange(x, "(b n) l d -> b (n l) d", n=views)
                y = block(torch.cat([scale, all_views], dim=1), sample_angles)
                scale, x = y[:, :1], rearrange(y[:, 1:], "b (n l) d -> (b n) l d", n=views)
        return torch.cat([previous, x], dim=-1), camera.reshape(samples, views, -1), scale
