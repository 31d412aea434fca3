"""Parameters that joined an optimizer late, as one does that is thawed on resuming.

Their moments start at zero, so Adam's bias correction must count their steps from there. An optimizer keeps
one count for each flat master, which is why each late_group gets parameter groups of its own.
"""

from collections import defaultdict
from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from ds_train.checkpoint.manifest import LateGroup
from ds_train.checkpoint.read import Checkpoint
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.shards import Shards
from ds_train.optim.muon import Muon


def find_late_groups(
    net: str, module: nn.Module, optimizer: Optimizer, checkpoint: Checkpoint
) -> list[LateGroup]:
    """Return the checkpoint's late_groups, and a new one of the trained parameters that have no moments."""
    moments = defaultdict(set)
    for owner, kind, name in (key.split("/", 2) for key in checkpoint.layouts):
        if owner == net and kind.startswith("optimizer."):
            moments[name].add(kind)

    def has_moments(name: str, parameter: nn.Parameter) -> bool:
        if isinstance(optimizer, Muon) and name in moments:  # A rule may have moved it to or from AdamW.
            return (parameter in optimizer.matrices) == ("optimizer.momentum_buffer" in moments[name])
        return name in moments

    trained = {
        name: has_moments(name, weight) for name, weight in module.named_parameters() if weight.requires_grad
    }
    late_groups = [
        LateGroup(parameters=[name for name in old.parameters if trained.get(name)], counters=old.counters)
        for old in checkpoint.manifest.nets[net].late_groups
    ]
    late_groups.append(
        LateGroup(parameters=[name for name in trained if moments and not trained[name]], counters=None)
    )
    return [late_group for late_group in late_groups if late_group.parameters]


def split_groups(optimizer: Optimizer, module: nn.Module, late_groups: Sequence[LateGroup]) -> None:
    """Call it before the engine starts."""
    numbers = {module.get_parameter(name): number for name, number in _numbers(late_groups).items()}
    optimizer.param_groups = [
        group | {"params": members}
        for group in optimizer.param_groups
        for number in (None, *range(len(late_groups)))
        if (members := [parameter for parameter in group["params"] if numbers.get(parameter) == number])
    ]


def late_groups_of_masters(shards: Shards, late_groups: Sequence[LateGroup], ranks: Ranks) -> dict[int, int]:
    """Return the late_group's number for each master that is in one. A rank may hold only its padding."""
    numbers = _numbers(late_groups)
    own = [(piece.master, numbers[piece.name]) for piece in shards.pieces if piece.name in numbers]
    return {master: number for share in ranks.gather(own) for master, number in share}


def _numbers(late_groups: Sequence[LateGroup]) -> dict[str, int]:
    return {name: number for number, late_group in enumerate(late_groups) for name in late_group.parameters}
