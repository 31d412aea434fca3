"""The heads, which all levels share. What follows their last convolution is in fp32."""

import itertools
import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ds_train.errors import UserError
from ds_train.models.detection.networks.layers import Conv, ConvUnit, Kernel, Probability
from ds_train.models.detection.networks.points import PointGenerator, Targets, assign
from ds_train.registry import MODELS

Share = Annotated[float, Field(ge=0, le=1)]


class Predictions(NamedTuple):
    """For each of the P points of all levels."""

    logits: Tensor
    """(B, P, K)"""
    distances: Tensor
    """(B, P, K, 2) to the start and the end, in strides; (B, P, 1, 2) if all classes share them."""
    points: Tensor
    mask: Tensor
    """(B, P), false on padding."""

    @property
    def scores(self) -> Tensor:
        """(B, P, K), and 0 on padding."""
        return self.logits.sigmoid() * self.mask[..., None]

    @property
    def segments(self) -> Tensor:
        """(B, P, K, 2), in steps."""
        segments = self.points[:, :1, None] + _around_point(self.distances, self.points)
        return segments.expand(*self.logits.shape, 2)


def _around_point(distances: Tensor, points: Tensor) -> Tensor:
    return torch.stack([-distances[..., 0], distances[..., 1]], dim=-1) * points[:, 3:, None]


class Errors(NamedTuple):
    """Sums for each sample, (B,)."""

    classification: Tensor
    regression: Tensor
    positives: Tensor

    @classmethod
    def of(cls, *sums: float) -> "Errors":
        return cls(*torch.tensor(sums, dtype=torch.float64, device="cpu"))


@dataclass(frozen=True)
class Criteria:
    cls_loss: nn.Module
    reg_loss: nn.Module
    iou_rate: nn.Module | None = None


class Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return x.float() * self.scale.float()


@MODELS.register_module()
class ActionFormerHead(nn.Module):
    loss_normalizer: Tensor

    def __init__(
        self,
        num_classes: PositiveInt,
        in_channels: PositiveInt,
        feat_channels: PositiveInt,
        prior_generator: PointGenerator,
        loss: Criteria,
        num_convs: NonNegativeInt = 3,
        loss_normalizer: PositiveFloat = 100.0,
        loss_normalizer_momentum: Share = 0.9,
        loss_weight: float = 1.0,
        center_sample: Literal["radius", "none"] | None = "radius",
        center_sample_radius: PositiveFloat = 1.5,
        label_smoothing: Probability = 0.0,
        cls_prior_prob: Probability = 0.01,
        filter_similar_gt: bool = True,
        kernel_size: Kernel = 3,
    ) -> None:
        super().__init__()
        self.num_classes, self.in_channels = num_classes, in_channels
        self.prior_generator, self.num_levels = prior_generator, len(prior_generator.strides)
        self.cls_loss, self.reg_loss = loss.cls_loss, loss.reg_loss
        self.momentum, self.loss_weight, self.smoothing = (
            loss_normalizer_momentum,
            loss_weight,
            label_smoothing,
        )
        self.radius = center_sample_radius if center_sample == "radius" else None
        self.only_shortest = filter_similar_gt
        self.register_buffer("loss_normalizer", torch.tensor(float(loss_normalizer)))
        self.widths = [in_channels, *[feat_channels] * num_convs]
        self.cls_convs, self.cls_head = self._tower(num_classes, kernel_size)
        self.reg_convs, self.reg_head = self._tower(2, kernel_size)
        self.scale = nn.ModuleList(Scale() for _ in range(self.num_levels))
        if cls_prior_prob and self.cls_head.bias is not None:
            nn.init.constant_(self.cls_head.bias, math.log(cls_prior_prob / (1 - cls_prior_prob)))

    def _tower(self, outputs: int, kernel: int) -> tuple[nn.ModuleList, Conv]:
        units = (ConvUnit(a, b, kernel) for a, b in itertools.pairwise(self.widths))
        return nn.ModuleList(units), Conv(self.widths[-1], outputs, kernel)

    def forward(self, levels: list[Tensor], masks: list[Tensor]) -> Predictions:
        logits, distances = [], []
        for x, mask, scale in zip(levels, masks, self.scale, strict=True):
            logits.append(_through(self.cls_convs, self.cls_head, x, mask).mT.float())
            regression = scale(_through(self.reg_convs, self.reg_head, x, mask)).relu()
            distances.append(self.distances(regression, x, mask))
        points = self.prior_generator(levels)
        return Predictions(
            torch.cat(logits, dim=1), torch.cat(distances, dim=1), points, torch.cat(masks, dim=1)
        )

    def distances(self, regression: Tensor, x: Tensor, mask: Tensor) -> Tensor:
        return regression.mT[:, :, None]

    def targets(self, predictions: Predictions, segments: Tensor, labels: Tensor) -> Targets:
        found = assign(
            predictions.points, segments, labels, self.num_classes, self.radius, self.only_shortest
        )
        return Targets(found.classes & predictions.mask[..., None], found.distances)

    def errors(self, predictions: Predictions, segments: Tensor, labels: Tensor) -> Errors:
        """Every point is computed and then masked, so a sample without actions takes the same path."""
        targets = self.targets(predictions, segments, labels)
        smoothed = targets.classes * (1 - self.smoothing) + self.smoothing / (self.num_classes + 1)
        classification = self.cls_loss(predictions.logits, smoothed) * predictions.mask[..., None]
        found = _around_point(predictions.distances, predictions.points)
        wanted = _around_point(targets.distances[:, :, None], predictions.points).expand_as(found)
        weights, regressed = self.weigh(found, wanted, targets.classes)
        return Errors(
            (classification * weights).sum(dim=(1, 2)),
            (self.reg_loss(found, wanted) * regressed).sum(dim=(1, 2)),
            targets.classes.any(dim=2).sum(dim=1),
        )

    def weigh(self, found: Tensor, wanted: Tensor, classes: Tensor) -> tuple[Tensor | float, Tensor]:
        """The factors on the classification terms, and which regression terms count."""
        return 1.0, classes.any(dim=2, keepdim=True)

    def losses(self, errors: Errors, *, running: bool) -> tuple[Tensor, Tensor]:
        """Classification and regression, per positive point: of these samples, or of a running average."""
        positives = errors.positives.sum().clamp(min=1)
        if running:
            positives = self.momentum * self.loss_normalizer + (1 - self.momentum) * positives
            self.loss_normalizer.copy_(positives)
        classification, regression = (
            errors.classification.sum() / positives,
            errors.regression.sum() / positives,
        )
        if self.loss_weight > 0:
            return classification, self.loss_weight * regression
        return classification, (classification / regression.clamp(min=0.01)).detach() * regression


def _through(units: nn.ModuleList, last: nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    for unit in units:
        x = unit(x, mask)
    return last(x)


@MODELS.register_module()
class TriDetHead(ActionFormerHead):
    """Each boundary is the expectation over the `num_bins` steps beside a point."""

    def __init__(
        self,
        num_classes: PositiveInt,
        in_channels: PositiveInt,
        feat_channels: PositiveInt,
        prior_generator: PointGenerator,
        loss: Criteria,
        num_convs: NonNegativeInt = 3,
        loss_normalizer: PositiveFloat = 100.0,
        loss_normalizer_momentum: Share = 0.9,
        loss_weight: float = 1.0,
        center_sample: Literal["radius", "none"] | None = "radius",
        center_sample_radius: PositiveFloat = 1.5,
        label_smoothing: Probability = 0.0,
        cls_prior_prob: Probability = 0.01,
        kernel_size: Kernel = 3,
        boundary_kernel_size: Kernel = 3,
        iou_weight_power: NonNegativeFloat = 0.2,
        num_bins: PositiveInt = 16,
    ) -> None:
        super().__init__(
            *(num_classes, in_channels, feat_channels, prior_generator, loss, num_convs),
            *(loss_normalizer, loss_normalizer_momentum, loss_weight, center_sample, center_sample_radius),
            *(label_smoothing, cls_prior_prob),
            kernel_size=kernel_size,
        )
        if loss.iou_rate is None:
            raise UserError('TriDetHead needs loss.iou_rate, such as dict(type="GIOULoss").')
        self.iou_rate, self.power, self.bins = loss.iou_rate, iou_weight_power, num_bins
        self.reg_head = Conv(self.widths[-1], 2 * (num_bins + 1), kernel_size)
        self.cls_start_convs, self.cls_start_head = self._tower(num_classes, boundary_kernel_size)
        self.cls_end_convs, self.cls_end_head = self._tower(num_classes, boundary_kernel_size)

    def distances(self, regression: Tensor, x: Tensor, mask: Tensor) -> Tensor:
        starts = _through(self.cls_start_convs, self.cls_start_head, x.detach(), mask).float()
        ends = _through(self.cls_end_convs, self.cls_end_head, x.detach(), mask).float()
        left, right = rearrange(regression, "b (side bin) t -> side b 1 t bin", side=2)
        steps = torch.arange(self.bins + 1, device=x.device)
        before = (F.pad(starts, (self.bins, 0)).unfold(2, len(steps), 1) + left).softmax(dim=3) * steps.flip(
            0
        )
        after = (F.pad(ends, (0, self.bins)).unfold(2, len(steps), 1) + right).softmax(dim=3) * steps
        return torch.stack([before.sum(dim=3), after.sum(dim=3)], dim=3).transpose(1, 2)

    def weigh(self, found: Tensor, wanted: Tensor, classes: Tensor) -> tuple[Tensor | float, Tensor]:
        overlap = torch.where(classes, 1 - self.iou_rate(found, wanted), 1)
        return overlap.clamp(min=1e-12) ** self.power, classes  # At 0 the power has no finite slope.
