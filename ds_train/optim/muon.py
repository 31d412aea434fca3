"""Muon for matrices and convolution kernels, and AdamW for the rest, on the shard view."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from ds_train.distributed.ranks import Ranks
from ds_train.distributed.shards import Shards
from ds_train.optim.whole_matrices import WholeMatrices

Group = dict[str, Any]
Decay = Annotated[float, Field(ge=0, lt=1)]

QUINTIC = 3.4445, -4.7750, 2.0315


def orthogonalised(update: Tensor, steps: int) -> Tensor:
    """Newton-Schulz steps on the matrix (first axis, rest), which bring its singular values near 1."""
    x = update.flatten(1)
    is_tall = x.shape[0] > x.shape[1]
    x = x.T if is_tall else x
    x = x / x.norm().clamp(min=1e-7)
    a, b, c = QUINTIC
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if is_tall else x).reshape(update.shape)


class Muon(Optimizer):
    """The momentum stays on the shards. DeepSpeed's own Muon clips the update, and not the gradient."""

    def __init__(
        self,
        params: list[Group],
        lr: NonNegativeFloat,
        momentum: Decay = 0.95,
        nesterov: bool = True,
        weight_decay: NonNegativeFloat = 0.01,
        adjust_lr: Literal["original", "match_rms_adamw"] = "original",
        ns_steps: PositiveInt = 5,
        ns_dtype: Literal["bf16", "fp32"] = "bf16",
        adamw_lr: NonNegativeFloat | None = None,
        betas: tuple[Decay, Decay] = (0.9, 0.999),
        eps: NonNegativeFloat = 1e-8,
    ) -> None:
        # ZeRO flattens each group into one master, so a group must be all of one kind.
        groups: list[Group] = [
            group | {"params": chosen, "muon": muon, "lr": lr if muon or adamw_lr is None else adamw_lr}
            for muon in (True, False)
            for group in params
            if (chosen := [each for each in group["params"] if (each.ndim > 1 and group["muon"]) == muon])
        ]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})
        self.matrices = {each for group in groups if group["muon"] for each in group["params"]}
        self.momentum, self.nesterov, self.adjust_lr = momentum, nesterov, adjust_lr
        self.ns_steps, self.ns_dtype = ns_steps, torch.bfloat16 if ns_dtype == "bf16" else torch.float32
        self.betas, self.eps = betas, eps

    def attach(
        self,
        shards: Shards,
        trained: Mapping[str, Tensor],
        shapes: Mapping[str, tuple[int, ...]],
        ranks: Ranks,
    ) -> None:
        """Learn where the parameters lie, once DeepSpeed has cut them up. All ranks must call it."""
        own = [piece.master for piece in shards.pieces if trained[piece.name] in self.matrices]
        with_matrices = {master for share in ranks.gather(own) for master in share}
        self.shards, self.shapes = shards, shapes
        self.numbers = {master: number for number, master in enumerate(shards.masters)}
        self.whole_matrices = WholeMatrices(shards, with_matrices, shapes, ranks)
        for master, number in self.numbers.items():
            moments = ["momentum_buffer"] if number in with_matrices else ["exp_avg", "exp_avg_sq"]
            self.state[master] = {"step": master.new_zeros(())}
            self.state[master] |= {name: torch.zeros_like(master) for name in moments}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """ZeRO shows us one master at a time, and stage 0 all at once."""
        matrices: dict[int, Group] = {}
        for group in self.param_groups:
            masters = [master for master in group["params"] if master.grad is not None]
            if group["muon"]:
                matrices |= {self.numbers[master]: group for master in masters}
            elif masters:
                self._step_adamw(masters, group)
        if matrices:
            self._step_muon(matrices)

    def _step_muon(self, groups: dict[int, Group]) -> None:
        """`groups` has the group of each master, by the master's number."""
        directions = {}
        for number, group in groups.items():
            master = self.shards.masters[number]
            state, gradient = self.state[master], master.grad
            assert gradient is not None
            state["step"] += 1
            average = state["momentum_buffer"].lerp_(gradient, 1 - self.momentum)
            direction = gradient.lerp(average, self.momentum) if self.nesterov else average
            directions[number] = direction.to(self.ns_dtype)
            master.mul_(1 - group["lr"] * group["weight_decay"])
        pieces = [piece for piece in self.shards.pieces if piece.master in groups]
        updates = self.whole_matrices.apply(
            lambda matrix: orthogonalised(matrix, self.ns_steps),
            groups,
            {piece.name: piece.within(directions[piece.master]) for piece in pieces},
            self.ns_dtype,
        )
        for piece in pieces:
            weights = piece.of(self.shards.masters)
            rate = groups[piece.master]["lr"] * self._scale(self.shapes[piece.name])
            weights.add_(updates[piece.name].to(weights.device), alpha=-rate)

    def _scale(self, shape: tuple[int, ...]) -> float:
        rows, columns = shape[0], math.prod(shape[1:])
        if self.adjust_lr == "original":
            return math.sqrt(max(1, rows / columns))
        return 0.2 * math.sqrt(max(rows, columns))

    def _step_adamw(self, masters: list[Tensor], group: Group) -> None:
        states = [self.state[master] for master in masters]
        adamw(
            masters,
            grads=[master.grad for master in masters if master.grad is not None],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=self.eps,
            maximize=False,
        )
