"""Implements the Muon optimizer for weights that ZeRO has sharded.

Muon orthogonalises the momentum of each matrix or convolution kernel, and uses that as its update. All other
parameters are updated by AdamW.

Under ZeRO an optimizer sees only masters: flat fp32 tensors that hold this rank's pieces of the parameters
(see distributed/shards.py). The momentum stays sharded like them. Orthogonalising needs a whole matrix, so
`WholeMatrices` assembles each on one rank and sends the pieces of the result back.
"""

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

NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
"""Each iteration maps a singular value s to a s + b s^3 + c s^5, with these as a, b and c."""


def orthogonalised(update: Tensor, steps: int) -> Tensor:
    """Bring the singular values of `update` near 1 by Newton-Schulz iteration.

    A tensor with more than two axes is treated as the matrix (first axis, all others).
    """
    x = update.flatten(1)
    is_tall = x.shape[0] > x.shape[1]
    x = x.T if is_tall else x
    x = x / x.norm().clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if is_tall else x).reshape(update.shape)


class Muon(Optimizer):
    """Muon for matrices and AdamW for the rest. Call `attach` after DeepSpeed has sharded the parameters.

    `ns_steps` and `ns_dtype` are the length and the precision of the Newton-Schulz iteration.

    DeepSpeed's own Muon is not used, because it clips the update instead of the gradient.
    """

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
        # ZeRO flattens each group into one master, so no group may mix Muon and AdamW parameters.
        groups: list[Group] = []
        for muon, rate in ((True, lr), (False, lr if adamw_lr is None else adamw_lr)):
            for group in params:
                chosen = [weight for weight in group["params"] if (weight.ndim > 1 and group["muon"]) == muon]
                if chosen:
                    groups.append(group | {"params": chosen, "muon": muon, "lr": rate})
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})
        self.matrices = {weight for group in groups if group["muon"] for weight in group["params"]}
        """The parameters that Muon updates. AdamW updates all other parameters."""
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
        """Learn which pieces the masters hold, and create their state. All ranks must call this."""
        local = [piece.master for piece in shards.pieces if trained[piece.name] in self.matrices]
        muon_masters = {master for numbers in ranks.gather(local) for master in numbers}
        self.shards, self.shapes = shards, shapes
        self.master_numbers = {master: number for number, master in enumerate(shards.masters)}
        self.whole_matrices = WholeMatrices(shards, muon_masters, shapes, ranks)
        for master, number in self.master_numbers.items():
            moments = ["momentum_buffer"] if number in muon_masters else ["exp_avg", "exp_avg_sq"]
            self.state[master] = {"step": master.new_zeros(())}
            self.state[master] |= {name: torch.zeros_like(master) for name in moments}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the masters that have a gradient. ZeRO calls this for one at a time, and stage 0 for all."""
        muon_groups: dict[int, Group] = {}
        for group in self.param_groups:
            masters = [master for master in group["params"] if master.grad is not None]
            if group["muon"]:
                muon_groups |= {self.master_numbers[master]: group for master in masters}
            elif masters:
                self._step_adamw(masters, group)
        if muon_groups:
            self._step_muon(muon_groups)

    def _step_muon(self, groups: dict[int, Group]) -> None:
        """Apply Muon's update to some masters. `groups` maps a master's index to its parameter group."""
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
            rate = groups[piece.master]["lr"] * self._lr_factor(self.shapes[piece.name])
            weights.add_(updates[piece.name].to(weights.device), alpha=-rate)

    def _lr_factor(self, shape: tuple[int, ...]) -> float:
        """Return the factor by which `adjust_lr` scales the learning rate for a matrix of this shape."""
        rows, columns = shape[0], math.prod(shape[1:])
        if self.adjust_lr == "original":
            return math.sqrt(max(1, rows / columns))
        return 0.2 * math.sqrt(max(rows, columns))  # 0.2 is the typical root mean square of AdamW's update.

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
