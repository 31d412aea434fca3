"""`init_from`: weights for a new run, from anything that `open_model` opens."""

import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ds_train.checkpoint.sources import open_model
from ds_train.checkpoint.stored import Weights, stored
from ds_train.config.schema import InitFrom
from ds_train.errors import UserError, some
from ds_train.task import Pretrained, Task

log = logging.getLogger(__name__)


def start_weights(task: Task, sources: Sequence[InitFrom]) -> None:
    """Each source is laid over those before, and the task has the last word."""
    filled: set[Tensor] = set()
    for part in task.pretrained_parts():
        load_pretrained(part, filled)
    for source in sources:
        warm_start(task.nets, source, filled)
    with torch.no_grad():
        task.finish_initial_weights(filled)


def warm_start(nets: Mapping[str, nn.Module], options: InitFrom, filled: set[Tensor]) -> None:
    """Networks are matched by name. If no name matches, the source's main one goes to the first wanted."""
    try:
        source = open_model(options.path)
        wanted = options.nets or list(nets)
        pairs = {net: net for net in wanted if net in source.nets} or {wanted[0]: source.choose(None)}
        for net in nets:
            if net in pairs:
                weights = _renamed(source.weights(pairs[net], ema=options.ema), options.prefixes)
                report = _load(net, nets[net], weights, options.skip_mismatched, filled)
                averaged = options.ema and pairs[net] in source.ema
                log.info("init_from %s%s: %s", source.path, " (EMA weights)" * averaged, report)
            else:
                log.info("init_from %s: nothing is loaded into %s.", source.path, net)
    except UserError as error:
        raise UserError(f"init_from: {error}") from None


def load_pretrained(part: Pretrained, filled: set[Tensor]) -> None:
    try:
        source = open_model(part.path)
        weights = source.weights(source.choose(None), ema=True)
        tensors = part.translate({name: each.read() for name, each in weights.items()})
        report = _load(type(part.module).__name__, part.module, stored(tensors), False, filled)
    except UserError as error:
        raise UserError(f"{part.key}: {error}") from None
    log.info("Pretrained weights from %s: %s", source.path, report)


def _renamed(weights: Weights, prefixes: dict[str, str]) -> Weights:
    """The longest prefix that fits a name is replaced."""
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in weights):
            raise UserError(
                f"no tensor starts with the prefix {prefix!r}. The source has {some(list(weights))}."
            )
    renamed = {}
    for name, tensor in weights.items():
        if fitting := [prefix for prefix in prefixes if name.startswith(prefix)]:
            longest = max(fitting, key=len)
            renamed[prefixes[longest] + name.removeprefix(longest)] = tensor
        else:
            renamed.setdefault(name, tensor)  # A name that was mapped here goes first.
    return renamed


@torch.no_grad()
def _load(net: str, module: nn.Module, weights: Weights, skip_mismatched: bool, filled: set[Tensor]) -> str:
    """Adds to `filled`, and returns a report."""
    own = module.state_dict(keep_vars=True)
    shared = [name for name in own if name in weights]
    loaded = [name for name in shared if weights[name].layout.shape == own[name].shape]
    mismatched = {
        name: f"{name} {weights[name].layout.shape} for {tuple(own[name].shape)}"
        for name in shared
        if weights[name].layout.shape != own[name].shape
    }
    if mismatched and not skip_mismatched:
        raise UserError(
            f"{len(mismatched)} tensors have another shape than in {net}: {some(list(mismatched.values()))}. "
            "Set skip_mismatched=True to leave those as they are."
        )
    if not loaded:
        raise UserError(
            f"no tensor matches {net} by name and shape. The source has {some(list(weights))}; {net} has "
            f"{some(list(own))}. Map the names with prefixes={{'old.': 'new.'}}."
        )
    for name in loaded:
        own[name].copy_(weights[name].read())
    filled.update(own[name] for name in loaded)  # A tied tensor is filled under any of its names.
    groups = {
        "skipped for their shape": list(mismatched.values()),
        "left random": [name for name in own if own[name] not in filled and name not in mismatched],
        "unused in the source": [name for name in weights if name not in own],
    }
    lines = [f"loaded {len(loaded)} of {len(own)} tensors into {net}"]
    for what, names in groups.items():
        if names:
            lines.append(f"  {len(names)} {what}: {some(names)}")
            log.debug("All that are %s: %s", what, ", ".join(names))
    return "\n".join(lines)
