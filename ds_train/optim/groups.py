"""Parameter groups by name pattern."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ds_train.config.schema import Group, Optim
from ds_train.errors import UserError, suggest


def _matches(rule: Group, net: str, name: str) -> bool:
    """A pattern covers a name with or without its network in front, and all that lies below it."""
    patterns = rule.match, f"{rule.match.rstrip('.')}.*"
    return any(fnmatchcase(each, pattern) for each in (name, f"{net}.{name}") for pattern in patterns)


def unmatched_rules(optim: Optim, nets: Mapping[str, nn.Module]) -> Iterator[str]:
    """A pattern that matches nothing is a misspelling."""
    for rule in dict.fromkeys(rule for net in nets for rule in optim.of(net).groups):
        names = [
            (net, name)
            for net in nets
            if rule in optim.of(net).groups
            for name, _ in nets[net].named_parameters()
        ]
        if not any(_matches(rule, net, name) for net, name in names):
            parts = {name.rsplit(".", depth)[0] for _, name in names for depth in range(name.count(".") + 1)}
            near = suggest(rule.match, parts)
            hint = near if len(near) < 200 else f"Names look like {names[0][1]!r}."
            yield f"optim.groups: {rule.match!r} matches no parameter. {hint}"


def _layer_factors(rule: Group, net: str, module: nn.Module) -> dict[str, float]:
    """A layer is a numbered block. What precedes them is one more, and what follows has the full rate."""
    assert rule.layer_decay
    names = [name for name, _ in module.named_parameters() if _matches(rule, net, name)]
    blocks = [found[0] if (found := re.match(r"(.*?\.)??\d+\.", name)) else None for name in names]
    layers = {block: number for number, block in enumerate(dict.fromkeys(filter(None, blocks)), 1)}
    if names and not layers and rule.layer_decay < 1:
        raise UserError(f"optim.groups: {rule.match!r} has layer_decay, but covers no numbered blocks.")
    factors, depth = {}, 0
    for name, block in zip(names, blocks, strict=True):
        depth = layers[block] if block else depth + (depth == len(layers))
        factors[name] = rule.layer_decay ** (len(layers) + 1 - depth)
    return factors


def parameter_groups(net: str, module: nn.Module, optim: Optim) -> list[dict[str, Any]]:
    """Freeze what the rules freeze, and group the rest. Later rules override earlier ones, key by key.

    Freezing has to be decided here: DeepSpeed trains wrongly what is thawed after it starts.
    """
    groups = defaultdict(list)
    layered = {rule: _layer_factors(rule, net, module) for rule in optim.groups if rule.layer_decay}
    for name, parameter in module.named_parameters():
        lr_mult, of_layer, decay, muon = 1.0, 1.0, None, True
        for rule in optim.groups:
            if _matches(rule, net, name):
                of_layer = layered[rule][name] if rule in layered else of_layer
                lr_mult = lr_mult if rule.lr_mult is None else rule.lr_mult
                decay = decay if rule.weight_decay is None else rule.weight_decay
                muon = muon if rule.muon is None else rule.muon
                if rule.frozen is not None:
                    parameter.requires_grad_(not rule.frozen)
        if parameter.ndim <= 1 and not optim.decay_1d:
            decay = 0.0
        if parameter.requires_grad:
            groups[lr_mult * of_layer, decay, muon].append(parameter)
    if not groups:
        raise UserError(f"Every parameter of {net} is frozen. Thaw some, or take it out of the task's nets.")
    return [
        {"params": parameters, "lr_mult": lr_mult, "muon": muon}
        | ({} if decay is None else {"weight_decay": decay})
        for (lr_mult, decay, muon), parameters in groups.items()
    ]
