"""The first weights of a run: a task's pretrained parts, and `init_from`."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ds_train.config.schema import InitFrom
from ds_train.errors import UserError, first_few
from ds_train.storage.fingerprints import InitialWeights, PartFingerprint, fingerprint, helper_fingerprints
from ds_train.storage.module_state import saved_tensors
from ds_train.task import Pretrained, Task
from ds_train.weights.matching import Fit, load_weights
from ds_train.weights.overlay import check_order
from ds_train.weights.sources import open_model
from ds_train.weights.stored import StoredModel, Weights, stored

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Layer:
    """What one source of `init_from` did to one network."""

    options: InitFrom
    source: StoredModel
    net: str
    fit: Fit


def load_initial_weights(task: Task, sources: Sequence[InitFrom]) -> InitialWeights:
    """Lay each source over those before it. The task has the last word."""
    nets = {net: fingerprint(saved_tensors(module)) for net, module in task.nets.items()}
    filled: set[Tensor] = set()
    parts = {
        part.key: PartFingerprint(path=str(part.path), fingerprint=load_pretrained(part, filled))
        for part in task.pretrained_parts()
    }
    warm_start(task.nets, sources, filled)
    with torch.no_grad():
        task.finish_initial_weights(filled)
    return InitialWeights(nets=nets, parts=parts, helpers=helper_fingerprints(task))


def load_pretrained(part: Pretrained, filled: set[Tensor], *, quiet: bool = False) -> str:
    """Fill one part, add its tensors to `filled`, and return their fingerprint."""
    name = type(part.module).__name__
    try:
        source = open_model(part.path)
        weights = source.weights(source.choose(None), ema=True)
        tensors = part.translate({key: tensor.read() for key, tensor in weights.items()})
        fit = load_weights(part.module, stored(tensors), is_ours=source.is_ours)
        _check_fit(name, part.module, fit, list(tensors), skip_mismatched=False)
        report = _note(name, part.module, fit, filled)
        if cause := _lost_tensors(name, part.module, fit, filled):
            raise UserError(
                f"{source.path} {cause} Let the part's `translate` rename or drop the unused ones."
            )
    except UserError as error:
        raise UserError(f"{part.key}: {error}") from None
    log.log(logging.DEBUG if quiet else logging.INFO, "Pretrained weights from %s: %s", source.path, report)
    own = saved_tensors(part.module)
    return fingerprint({key: own[key] for key in fit.loaded})


def warm_start(
    nets: Mapping[str, nn.Module],
    sources: Sequence[InitFrom],
    filled: set[Tensor],
    only: Collection[str] = (),
) -> None:
    """Load all sources into all networks, or into `only` these, and add their tensors to `filled`."""
    try:
        layers = [layer for options in sources for layer in _load(nets, options, filled, only or nets)]
        check_order(_filled_by_each(layers))
        for layer in layers:
            skipped = {name for other in layers if other.net == layer.net for name in other.fit.mismatched}
            cause = _lost_tensors(layer.net, nets[layer.net], layer.fit, filled, skipped)
            if cause and not layer.options.partial:
                raise UserError(
                    f"{layer.source.path} {cause} Map the names with prefixes={{'old.': 'new.'}}. If only "
                    "a part is meant to be loaded, write init_from=dict(path=..., partial=True)."
                )
    except UserError as error:
        raise UserError(f"init_from: {error}") from None


def _load(
    nets: Mapping[str, nn.Module], options: InitFrom, filled: set[Tensor], only: Collection[str]
) -> list[_Layer]:
    """Networks are matched by name. If no name matches, the source's main one goes to the first wanted."""
    wanted = options.nets or list(nets)
    if not set(wanted) & set(only):
        return []
    source, layers = open_model(options.path), []
    pairs = {net: net for net in wanted if net in source.nets} or {wanted[0]: source.choose(None)}
    for net in (net for net in nets if net in only):
        if net not in pairs:
            log.info("init_from %s: nothing is loaded into %s.", source.path, net)
            continue
        weights = _renamed(source.weights(pairs[net], ema=options.ema), options.prefixes)
        fit = load_weights(nets[net], weights, is_ours=source.is_ours)
        _check_fit(net, nets[net], fit, list(weights), skip_mismatched=options.skip_mismatched)
        averaged = " (EMA weights)" if options.ema and pairs[net] in source.ema else ""
        log.info("init_from %s%s: %s", source.path, averaged, _note(net, nets[net], fit, filled))
        layers.append(_Layer(options, source, net, fit))
    return layers


def _filled_by_each(layers: Sequence[_Layer]) -> list[tuple[StoredModel, set[str]]]:
    found: dict[int, tuple[StoredModel, set[str]]] = {}
    for layer in layers:
        names = found.setdefault(id(layer.source), (layer.source, set()))[1]
        names.update(f"{layer.net}.{name}" for name in layer.fit.loaded)
    return list(found.values())


def _renamed(weights: Weights, prefixes: dict[str, str]) -> Weights:
    """The longest prefix that fits a name is replaced."""
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in weights):
            raise UserError(
                f"no tensor starts with the prefix {prefix!r}. The source has {first_few(list(weights))}."
            )
    renamed = {}
    for name, tensor in weights.items():
        if fitting := [prefix for prefix in prefixes if name.startswith(prefix)]:
            longest = max(fitting, key=len)
            renamed[prefixes[longest] + name.removeprefix(longest)] = tensor
        else:
            renamed.setdefault(name, tensor)  # A name that was mapped here goes first.
    return renamed


def _check_fit(net: str, module: nn.Module, fit: Fit, names: list[str], *, skip_mismatched: bool) -> None:
    if fit.mismatched and not skip_mismatched:
        raise UserError(
            f"{len(fit.mismatched)} tensors have another shape than in {net}: "
            f"{first_few(_mismatches(module, fit))}. Set skip_mismatched=True to leave those as they are."
        )
    if not fit.loaded:
        raise UserError(
            f"no tensor matches {net} by name and shape. The source has {first_few(names)}; {net} has "
            f"{first_few(list(saved_tensors(module)))}. Map the names with prefixes={{'old.': 'new.'}}."
        )


def _mismatches(module: nn.Module, fit: Fit) -> list[str]:
    own = saved_tensors(module)
    return [f"{name} {shape} for {tuple(own[name].shape)}" for name, shape in fit.mismatched.items()]


def _left_random(module: nn.Module, filled: set[Tensor], skipped: Collection[str]) -> list[str]:
    own = saved_tensors(module)
    known = filled | {own[name] for name in skipped}
    return [name for name, tensor in own.items() if tensor not in known]


def _lost_tensors(
    net: str, module: nn.Module, fit: Fit, filled: set[Tensor], skipped: Collection[str] = ()
) -> str | None:
    """Tensors that are left over on both sides most likely belong together, under other names."""
    if fit.unused and (random := _left_random(module, filled, skipped)):
        return (
            f"leaves {len(random)} tensors of {net} random ({first_few(random)}), while {len(fit.unused)} of "
            f"its own go unused ({first_few(fit.unused)})."
        )
    return None


def _note(net: str, module: nn.Module, fit: Fit, filled: set[Tensor]) -> str:
    """Add the loaded tensors to `filled`, and return a report."""
    own = saved_tensors(module)
    filled.update(own[name] for name in fit.loaded)  # A tied tensor is filled under any of its names.
    groups = {
        "skipped for their shape": _mismatches(module, fit),
        "left random": _left_random(module, filled, fit.mismatched),
        "unused in the source": fit.unused,
    }
    lines = [f"loaded {len(fit.loaded)} of {len(own)} tensors into {net}"]
    for what, names in groups.items():
        if names:
            lines.append(f"  {len(names)} {what}: {first_few(names)}")
            log.debug("All that are %s: %s", what, ", ".join(names))
    return "\n".join(lines)
