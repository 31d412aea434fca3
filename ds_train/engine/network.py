"""One trained network in its own DeepSpeed engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import deepspeed
import torch
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ds_train.config.deepspeed_json import lookup
from ds_train.config.deepspeed_settings import derive_settings
from ds_train.config.schema import HALF_WEIGHTS, Config
from ds_train.engine import internals, precision
from ds_train.engine.blocks import marked, prepare_blocks
from ds_train.engine.branches import BranchGuard
from ds_train.engine.ema import MovingAverage
from ds_train.engine.loss_limit import LossLimit
from ds_train.engine.muon import Muon
from ds_train.engine.plan import NetPlan
from ds_train.engine.ranks import Ranks
from ds_train.engine.shards import even_share
from ds_train.task import Loss

Result = TypeVar("Result")


@dataclass(frozen=True)
class Update:
    applied: bool
    lr: float
    loss_scale: float
    grad_norm: Tensor
    """Before clipping. It stays on the device until it is logged."""
    excess_loss: float | None
    """The step's loss, if `optim.max_loss` is why it was skipped."""


class _Entry(nn.Module):
    """What the engine wraps. Its forward runs the task, which calls `net` as an ordinary module."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, work: Callable[[], Tensor | None]) -> Tensor | None:
        return work()


class Network:
    def __init__(self, plan: NetPlan, config: Config, ranks: Ranks) -> None:
        self.name, self.module, self.optimizer = plan.name, plan.module, plan.optimizer
        self.schedule = plan.schedule
        self.clip_grad_norm = config.optim.of(plan.name).clip_grad_norm
        self.stage, self.precision = config.engine.zero_stage, config.engine.precision
        self.device = ranks.device
        self.accumulation = config.data.accumulation(ranks.size)
        self.limit = LossLimit(config.optim.of(plan.name).max_loss, self.accumulation, ranks)
        self.rates = [group["lr"] * group["lr_mult"] for group in self.optimizer.param_groups]
        self.base_rate = self.optimizer.param_groups[0]["lr"]
        self.updates = 0
        self.skipped = 0
        self.skipped_in_a_row = 0

        parameters = dict(self.module.named_parameters())
        self.trained = {name: each for name, each in parameters.items() if each.requires_grad}
        self.shapes = {name: tuple(each.shape) for name, each in parameters.items()}
        # Frozen parameters have no master, and half precision rounds them. Checkpoints get them from here.
        self.frozen = {
            name: each.detach().flatten()[slice(*even_share(each.numel(), ranks.rank, ranks.size))].clone()
            for name, each in parameters.items()
            if name not in self.trained
        }
        half = self.precision in HALF_WEIGHTS
        exact = {name: each.detach() for name, each in self.trained.items()} if half else {}

        whole = self._prepare_module(config)
        self.guard = BranchGuard(self.trained, whole, self.stage, ranks)
        self.engine = self._initialize(config, ranks)
        names: dict[Tensor, str] = {each: name for name, each in self.trained.items()}
        self.shards = internals.find_shards(self.engine, names, ranks.rank)
        if half:  # DeepSpeed made its masters from the rounded weights.
            for piece in self.shards.pieces:
                piece.of(self.shards.masters).copy_(exact[piece.name].flatten()[piece.start : piece.stop])
        if isinstance(self.optimizer, Muon):
            self.optimizer.attach(self.shards, self.trained, self.shapes, ranks)
        self.ema = None
        if config.ema and plan.ema_start is not None:
            self.ema = MovingAverage(self.shards, config.ema.decay, plan.ema_start, config.ema.every)

    def _prepare_module(self, config: Config) -> list[nn.Module]:
        """Returns the blocks that ZeRO-3 gathers whole."""
        self.module.train()
        if self.precision in HALF_WEIGHTS:
            precision.widen_norms(self.module)
        prepare_blocks(self.module, config.engine)
        if self.stage < 3:
            return []
        # Hooks on a compiled block's children would break its graph at each of them.
        compiled = marked(self.module, "checkpointable") if config.engine.compile else []
        whole = list(dict.fromkeys(marked(self.module, "data_dependent") + compiled))
        for block in whole:
            set_z3_leaf_module(block, True)
            block.register_forward_pre_hook(_inputs_need_gradients)
        return whole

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

    def accumulate(self, compute: Callable[[], Loss]) -> dict[str, Tensor]:
        """Add one micro-batch's gradient. Returns its loss and terms, still on the device."""
        terms: dict[str, Tensor] = {}

        def forward() -> Tensor:
            loss = compute()
            for name, term in {"loss": loss.value, **loss.terms}.items():
                # A copy: the mean from one of torch's losses holds on to the memory of all its elements.
                terms[name] = torch.as_tensor(term).detach().clone()
            # A loss can be infinite and its gradient finite. This makes every rank skip then too.
            return loss.value.float() * torch.where(terms["loss"].isfinite(), 1.0, torch.nan)

        loss = self.guard.guarded(lambda: self._forward(forward))
        if self.limit.is_passed_with(terms["loss"]):
            loss = loss * torch.nan  # Stage 2 has no other way to drop the gradients so far.
        with internals.closing_calls():
            self.engine.backward(loss / self.accumulation, scale_wrt_gas=False)
        return terms

    def step(self) -> Update:
        """Apply the accumulated gradient, unless any rank's is not finite or the loss is above its limit."""
        factor = self.schedule(self.updates)
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * factor
        scaler = internals.loss_scaler_state(self.engine)
        self.guard.fill_gradients()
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
        return Update(applied, self.base_rate * factor, scaler.get("cur_scale", 1.0), norm, self.limit.excess)

    def _inspect_gradients(self) -> None:
        """At stage 0 DeepSpeed neither measures nor skips. By now all ranks have the same gradients."""
        parameters = list(self.trained.values())
        self._norm = nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
        self._finite = bool(self._norm.isfinite())
        if not self._finite:
            self.module.zero_grad()  # An optimizer passes over parameters without a gradient.
        elif self.clip_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, self.clip_grad_norm, self._norm)


def _inputs_need_gradients(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """ZeRO-3 collects a whole block's gradients when its inputs get theirs, and too early if none does."""
    if not torch.is_grad_enabled() or not any(each.requires_grad for each in block.parameters()):
        return inputs

    def needing(tensor: Tensor) -> Tensor:
        return (
            tensor.detach().requires_grad_()
            if tensor.is_floating_point() and not tensor.requires_grad
            else tensor
        )

    return tree_map_only(Tensor, needing, inputs)
