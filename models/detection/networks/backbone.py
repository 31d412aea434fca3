"""What turns frames into the detector's features: normalising, chunking, a video network, and pooling."""

from dataclasses import dataclass
from typing import Literal

import einops
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from ds_train.errors import UserError
from ds_train.models.detection.networks.layers import stretched
from ds_train.registry import MODELS


@dataclass(frozen=True)
class Preprocessor:
    type: Literal["mmaction.ActionDataPreprocessor"] = "mmaction.ActionDataPreprocessor"
    mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (58.395, 57.12, 57.375)
    format_shape: Literal["NCTHW"] = "NCTHW"


@dataclass(frozen=True)
class Custom:
    pretrain: str | None = None
    freeze_backbone: bool = False
    norm_eval: bool = False
    pre_processing_pipeline: list[nn.Module] | None = None
    post_processing_pipeline: list[nn.Module] | None = None


@MODELS.register_module()
class Rearrange(nn.Module):
    """`keys` is there for OpenTAD's configs. A pipeline carries one tensor."""

    def __init__(self, ops: str, keys: list[str] | None = None, **axes: int) -> None:
        super().__init__()
        self.ops, self.axes = ops, axes

    def forward(self, x: Tensor) -> Tensor:
        return einops.rearrange(x, self.ops, **self.axes)


@MODELS.register_module()
class Reduce(nn.Module):
    def __init__(
        self, ops: str, reduction: Literal["mean", "max", "min", "sum"], keys: list[str] | None = None
    ) -> None:
        super().__init__()
        self.ops, self.reduction = ops, reduction

    def forward(self, x: Tensor) -> Tensor:
        return einops.reduce(x, self.ops, self.reduction)


@MODELS.register_module()
class Interpolate(nn.Module):
    def __init__(
        self, size: PositiveInt, keys: list[str] | None = None, mode: Literal["linear"] = "linear"
    ) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return stretched(x, self.size)


@MODELS.register_module(name="mmaction.Recognizer3D")
class VideoBackbone(nn.Module):
    """Pipelines see (B, 1, C, T, H, W). Without them, chunks are cut, averaged over space and joined."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, backbone: nn.Module, data_preprocessor: Preprocessor = Preprocessor(), custom: Custom = Custom()
    ) -> None:
        super().__init__()
        self.backbone, self.custom = backbone, custom
        self.out_channels = getattr(backbone, "out_channels", None)
        self.total_frames = getattr(backbone, "total_frames", None)
        self.before = nn.Sequential(*custom.pre_processing_pipeline or [])
        self.after = nn.Sequential(*custom.post_processing_pipeline or [])
        for name in ("mean", "std"):
            values = torch.tensor(getattr(data_preprocessor, name))
            self.register_buffer(name, values, persistent=False)
        if custom.freeze_backbone:
            backbone.requires_grad_(False)

    def train(self, mode: bool = True) -> "VideoBackbone":
        super().train(mode)
        for layer in self.backbone.modules() if self.custom.norm_eval else []:
            if isinstance(layer, nn.modules.batchnorm._NormBase):
                layer.eval()
        return self

    def forward(self, frames: Tensor, steps: int) -> Tensor:
        """uint8 (B, T, H, W, 3) to (B, C, steps)."""
        x = einops.rearrange((frames - self.mean) / self.std, "b t h w c -> b 1 c t h w")
        try:
            if self.before:
                x = self.before(x)
            else:
                length = getattr(self.backbone, "num_frames", frames.shape[1])
                x = einops.rearrange(x, "b n c (chunk t) h w -> (b chunk) n c t h w", t=length)
            x = self.backbone(x.flatten(0, 1)).unflatten(0, x.shape[:2])
            if self.after:
                x = self.after(x)
            else:
                x = stretched(
                    einops.reduce(x, "(b chunk) n c t h w -> b c (chunk t)", "mean", b=len(frames)), steps
                )
        except einops.EinopsError as error:
            reason = " ".join(str(error).split())
            raise UserError(f"task.model.backbone: a pipeline does not fit the frames. {reason}") from None
        if x.ndim != 3 or (len(x), x.shape[2]) != (len(frames), steps):
            raise UserError(
                f"task.model.backbone: its pipelines give {tuple(x.shape)} for {len(frames)} samples of "
                f"{steps} steps. Fit them to the data set, or leave them out."
            )
        return x
