"""One trained network in its own DeepSpeed engine."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import deepspeed
import torch
from torch import Tensor, nn

from ds_train.checkpoint.manifest import LateGroup
from ds_train.config.deepspeed_json import lookup
from ds_train.config.deepspeed_settings import derive_settings
from ds_train.config.schema import HALF_WEIGHTS, Config
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.shards import even_share
from ds_train.engine import internals, precision
from ds_train.engine.blocks import modules_marked, prepare_blocks
from ds_train.engine.branches import BranchGuard
from ds_train.engine.losses import LoggedLoss, unpack_loss
from ds_train.engine.nested_backward import BackwardGuard, without_reentrant_checkpoints
from ds_train.engine.zero3.gathering import Gathering
from ds_train.engine.zero3.lockstep import Lockstep
from ds_train.optim.ema import MovingAverage
from ds_train.optim.loss_limit import LossLimit
from ds_train.optim.muon import Muon
from ds_train.optim.setup import NetSetup
from ds_train.storage.module_state import as_stored
from ds_train.task import Loss

Result = TypeVar("Result")


@dataclass(frozen=True)
class Update:
    applied: bool
    lr: float
    loss_scale: float
    grad_norm: Tensor
    """Before clipping. It stays on the device until it is logged."""
    mean_weight: float
    """Of the step's micro-batches on all ranks."""
    excess_loss: float | None
    """The step's loss, if `optim.max_loss` is why it was skipped."""


class _Entry(nn.Module):
    """What the engine wraps. Its forward runs the task, which calls `net` as an ordinary module."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, work: Callable[[], Tensor | None]) -> Tensor | None:
        return work()

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Stage 3 takes the first one's type for the network's, and refuses a frozen integer."""
        return iter(
            sorted(
                super().parameters(recurse),
                key=lambda weight: weight.element_size() == 1 or not weight.is_floating_point(),
            )
        )


class Network:
    def __init__(self, setup: NetSetup, config: Config, ranks: Ranks) -> None:
        self.name, self.module, self.optimizer = setup.name, setup.module, setup.optimizer
        self.schedule = setup.schedule
        self.clip_grad_norm = config.optim.of(setup.name).clip_grad_norm
        self.stage, self.precision = config.engine.zero_stage, config.engine.precision
        self.ranks, self.device = ranks, ranks.device
        self.accumulation = config.data.accumulation(ranks.size)
        self.limit = LossLimit(config.optim.of(setup.name).max_loss, self.accumulation, ranks)
        self.rates = [group["lr"] * group["lr_mult"] for group in self.optimizer.param_groups]
        self.base_rate = self.optimizer.param_groups[0]["lr"]
        self.updates = 0
        self.skipped = 0
        self.skipped_in_a_row = 0
        self.weights: list[float] = []
        """Of this step's micro-batches so far."""

        parameters = dict(self.module.named_parameters())
        self.trained = {name: each for name, each in parameters.items() if each.requires_grad}
        self.shapes = {name: tuple(as_stored(weight).shape) for name, weight in parameters.items()}
        # Frozen parameters have no master, and half precision rounds them. Checkpoints get them from here.
        self.frozen = {
            name: _own_share(as_stored(weight).flatten(), ranks)
            for name, weight in parameters.items()
            if name not in self.trained
        }
        half = self.precision in HALF_WEIGHTS
        exact = {name: each.detach() for name, each in self.trained.items()} if half else {}

        self.gathering = self._prepare_module(config)
        self.branches = BranchGuard(self.trained.values(), self.stage, ranks)
        self.backward_guard = BackwardGuard(self.name, self.trained, self.stage)
        self.engine = self._initialize(config, ranks)
        if self.gathering:
            self.gathering.attach(self.engine)
        names: dict[Tensor, str] = {each: name for name, each in self.trained.items()}
        self.shards = internals.find_shards(self.engine, names, ranks.rank)
        if half:  # DeepSpeed made its masters from the rounded weights.
            for piece in self.shards.pieces:
                piece.of(self.shards.masters).copy_(exact[piece.name].flatten()[piece.start : piece.stop])
        if isinstance(self.optimizer, Muon):
            self.optimizer.attach(self.shards, self.trained, self.shapes, ranks)
        self.late_groups: list[LateGroup] = []
        self.late_group_of_master: dict[int, int] = {}
        self.ema = None
        if config.ema and setup.ema_start is not None:
            self.ema = MovingAverage(self.shards, config.ema, setup.ema_start)

    def _prepare_module(self, config: Config) -> Gathering | None:
        self.module.train()
        if self.precision in HALF_WEIGHTS:
            precision.widen_norms(self.module)
        prepare_blocks(self.module, config.engine)
        if self.stage < 3:
            return None
        # Hooks on a compiled block's children would break its graph at each of them.
        compiled = modules_marked(self.module, "checkpointable") if config.engine.compile else []
        whole = list(dict.fromkeys(modules_marked(self.module, "data_dependent") + compiled))
        return Gathering(self.name, self.module, whole)

    def _initialize(self, config: Config, ranks: Ranks) -> Any:
        count, cuda = sum(each.numel() for each in self.trained.values()), self.device.type == "cuda"
        settings = derive_settings(config, self.name, parameters=count, ranks=ranks.size, cuda=cuda)
        engine = deepspeed.initialize(model=_Entry(self.module), optimizer=self.optimizer, config=settings)[0]
        internals.merge_masters(engine, ranks.rank)
        if self.precision == "fp16":
            floor_is_set = lookup(settings, "fp16.min_loss_scale") not in (None, 1)  # 1 is boilerplate.
            internals.let_loss_scale_fall(engine, floor_is_set=floor_is_set)
        if self.stage == 0:
            self.optimizer.register_step_pre_hook(lambda *_: self._inspect_gradients())
        return engine

    def set_active(self, active: bool) -> None:
        for parameter in self.trained.values():
            parameter.requires_grad_(active)

    def call(self, work: Callable[[], Result]) -> Result:
        """Run `work` in this network's precision, where ZeRO-3 expects a forward pass."""
        results = []
        self._forward(lambda: results.append(work()))
        return results[0]

    def _forward(self, work: Callable[[], Tensor | None]) -> Tensor:
        def in_precision() -> Tensor | None:
            with precision.autocast(self.precision, self.device):
                return work()

        return self.engine(in_precision)

    def accumulate(self, compute: Callable[[], Loss], lockstep: Lockstep | None) -> LoggedLoss:
        """Add one micro-batch's gradient. `lockstep` is None below stage 3."""
        results: list[tuple[LoggedLoss, bool]] = []

        def inside_engine() -> Tensor:
            value, measured = unpack_loss(compute(), self.device)
            results.append((measured, not value.requires_grad))
            # The engine expects the backward pass to reach its output, so a constant needs a graph too.
            return value if value.requires_grad else value + torch.zeros_like(value, requires_grad=True)

        def forward() -> tuple[Tensor, bool]:
            return self._forward(inside_engine), results[0][1]

        def backward(loss: Tensor) -> Tensor:
            return self._backward(loss, results[0][0].weight)

        with without_reentrant_checkpoints():
            if lockstep:
                lockstep.train(self.name, forward, backward)
            else:
                self.branches.train(forward, backward)
        return results[0][0]

    def _backward(self, loss: Tensor, weight: float) -> Tensor:
        """Return the factor on the loss. NaN makes all ranks skip, which is stage 2's only way to do so."""
        self.weights.append(weight)
        factor = torch.where(
            loss.isfinite(), weight, torch.nan
        )  # An infinite loss may have a finite gradient.
        if self.limit.exceeded_by(loss.detach(), weight):
            factor = factor * torch.nan
        loss = loss * factor / self.accumulation
        with internals.closing_calls(), self.backward_guard.backward_from(loss):
            self.engine.backward(loss, scale_wrt_gas=False)
        return factor

    def step(self) -> Update:
        """Apply the accumulated gradient, unless any rank's is not finite or the loss is above its limit."""
        factor = self.schedule(self.updates)
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * factor
        scaler = internals.loss_scaler_state(self.engine)
        self.branches.fill_gradients()
        # The gradients are the mean of weight times loss. Without any weight they are zero, and stay so.
        self._mean_weight, self.weights = self.ranks.mean(self.weights) or 1.0, []
        with internals.gradients_divided_by(self.engine, self._mean_weight) if self.stage else nullcontext():
            self.engine.step()
        if self.limit.excess is not None:  # That was no overflow.
            internals.restore_loss_scaler(self.engine, scaler)
        if self.stage == 0:
            applied, norm = self._finite, self._norm
        else:
            applied = self.engine.was_step_applied()
            norm = torch.as_tensor(self.engine.get_global_grad_norm() if applied else torch.nan)
        self.skipped += not applied
        self.skipped_in_a_row = 0 if applied else self.skipped_in_a_row + 1
        if applied:
            self.updates += 1
            if self.ema:
                self.ema.update(self.updates)
        scale = scaler.get("cur_scale", 1.0)
        return Update(applied, self.base_rate * factor, scale, norm, self._mean_weight, self.limit.excess)

    def _inspect_gradients(self) -> None:
        """At stage 0 DeepSpeed neither measures nor skips. By now all ranks have the same gradients."""
        parameters = list(self.trained.values())
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if self._mean_weight != 1:
            torch._foreach_div_(gradients, self._mean_weight)
        self._norm = nn.utils.get_total_norm(gradients)
        self._finite = bool(self._norm.isfinite())
        if not self._finite:
            self.module.zero_grad()  # An optimizer passes over parameters without a gradient.
        elif self.clip_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, self.clip_grad_norm, self._norm)


def _own_share(flat: Tensor, ranks: Ranks) -> Tensor:
    return flat[slice(*even_share(len(flat), ranks.rank, ranks.size))].clone()
