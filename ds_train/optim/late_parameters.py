"""Gives parameters that joined the optimizer late a step count of their own.

A "late group" is a set of parameters that joined at the same time, as when a config unfreezes them on
resuming. Their moments, which are the optimizer's running averages, start at zero, so Adam's bias correction
must count their steps from there.

Under ZeRO the optimizer sees each parameter group as flat fp32 tensors, the masters, and keeps one count per
master. So each late group is moved into parameter groups of its own.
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
    """Return the checkpoint's late groups, and a new one for the trained parameters without saved moments."""
    moments = defaultdict(set)  # The kinds of moment that the checkpoint has for each parameter.
    for saved_net, kind, name in (key.split("/", 2) for key in checkpoint.layouts):
        if saved_net == net and kind.startswith("optimizer."):
            moments[name].add(kind)

    def has_moments(name: str, parameter: nn.Parameter) -> bool:
        if isinstance(optimizer, Muon) and name in moments:  # A rule may have switched it to or from AdamW.
            return (parameter in optimizer.matrices) == ("optimizer.momentum_buffer" in moments[name])
        return name in moments

    has_saved_moments = {
        name: has_moments(name, weight) for name, weight in module.named_parameters() if weight.requires_grad
    }
    late_groups = [
        LateGroup(parameters=list(filter(has_saved_moments.get, old.parameters)), counters=old.counters)
        for old in checkpoint.manifest.nets[net].late_groups
    ]
    newcomers = [name for name, is_saved in has_saved_moments.items() if moments and not is_saved]
    late_groups.append(LateGroup(parameters=newcomers, counters=None))
    return [late_group for late_group in late_groups if late_group.parameters]


def split_groups(optimizer: Optimizer, module: nn.Module, late_groups: Sequence[LateGroup]) -> None:
    """Split the optimizer's groups so that none mixes a late group with other parameters.

    Call this before the engine starts, which flattens each group.
    """
    numbers = {module.get_parameter(name): number for name, number in _group_numbers(late_groups).items()}
    optimizer.param_groups = [
        group | {"params": members}
        for group in optimizer.param_groups
        for number in (None, *range(len(late_groups)))
        if (members := [parameter for parameter in group["params"] if numbers.get(parameter) == number])
    ]


def late_groups_of_masters(shards: Shards, late_groups: Sequence[LateGroup], ranks: Ranks) -> dict[int, int]:
    """Map the index of each master that holds a late group to that group's index.

    All ranks must call this. They pool what they know, since a rank may hold only a master's padding.
    """
    numbers = _group_numbers(late_groups)
    local = [(piece.master, numbers[piece.name]) for piece in shards.pieces if piece.name in numbers]
    return {master: number for pairs in ranks.gather(local) for master, number in pairs}


def _group_numbers(late_groups: Sequence[LateGroup]) -> dict[str, int]:
    """Map each late parameter's name to the index of its late group."""
    return {name: number for number, late_group in enumerate(late_groups) for name in late_group.parameters}
