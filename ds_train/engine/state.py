"""Moves one network's state between the shard view and a checkpoint."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ds_train.checkpoint.manifest import LateGroup, NetState
from ds_train.checkpoint.read import Checkpoint
from ds_train.checkpoint.write import Range
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.shards import even_share
from ds_train.engine import internals
from ds_train.engine.network import Network
from ds_train.storage.module_state import (
    as_stored,
    copy_into,
    extra_state_owners,
    pack_extra_state,
    saved_buffers,
    saved_tensors,
    unpack_extra_state,
)

OPTIMIZER = "optimizer."


def _is_counter(name: str, value: Any, master: Tensor) -> bool:
    """Optimizer state is either one value per element, or a number such as Adam's step."""
    return name == "step" or not isinstance(value, Tensor) or value.shape != master.shape


def _flats(network: Network, index: int) -> dict[str, Tensor]:
    """A master, and each tensor that is laid out like it, by kind."""
    master = network.shards.masters[index]
    flats = {"weights": master} | ({"ema": network.ema.values[index]} if network.ema else {})
    state = network.optimizer.state.get(master, {})
    return flats | {
        OPTIMIZER + name: each for name, each in state.items() if not _is_counter(name, each, master)
    }


def own_ranges(network: Network, ranks: Ranks) -> Iterator[Range]:
    """Views of all that this rank saves. Over all ranks they cover each element once."""
    for piece in network.shards.pieces:
        first, end = 0, piece.stop - piece.start
        if network.shards.replicated:
            first, end = even_share(end, ranks.rank, ranks.size)
        for kind, flat in _flats(network, piece.master).items():
            key, shape = f"{network.name}/{kind}/{piece.name}", network.shapes[piece.name]
            yield Range(key, shape, piece.start + first, piece.within(flat)[first:end])
    for name, values in network.frozen.items():
        first, _ = even_share(math.prod(network.shapes[name]), ranks.rank, ranks.size)
        yield Range(f"{network.name}/weights/{name}", network.shapes[name], first, values)
    if ranks.is_first:
        whole = {name: as_stored(getattr(owner, own)) for name, owner, own in saved_buffers(network.module)}
        whole |= {
            name: pack_extra_state(owner.get_extra_state())
            for name, owner in extra_state_owners(network.module).items()
        }
        for name, tensor in whole.items():
            yield Range(f"{network.name}/weights/{name}", tuple(tensor.shape), 0, tensor.flatten())


def net_state(network: Network, optimizer: str, argument: str | None) -> NetState:
    def counters(late_group: int | None) -> dict[str, float]:
        return {
            name: float(value)
            for number, master in enumerate(network.shards.masters)
            if network.late_group_of_master.get(number) == late_group
            for name, value in network.optimizer.state.get(master, {}).items()
            if value is not None and _is_counter(name, value, master)
        }

    return NetState(
        updates=network.updates,
        skipped=network.skipped,
        skipped_in_a_row=network.skipped_in_a_row,
        loss_scaler=internals.loss_scaler_state(network.engine),
        optimizer=optimizer,
        optimizer_counters=counters(None),
        late_groups=[
            LateGroup(parameters=late_group.parameters, counters=counters(number))
            for number, late_group in enumerate(network.late_groups)
        ],
        ema_bias=network.ema.bias if network.ema else 0.0,
        argument=argument,
        aliases=_aliases(network.module),
    )


def _aliases(module: nn.Module) -> dict[str, str]:
    """Tied parameters, and the buffers of modules that are registered twice."""
    stored = {id(getattr(owner, own_name)): name for name, owner, own_name in saved_buffers(module)}
    stored |= {id(parameter): name for name, parameter in module.named_parameters()}
    return {
        name: stored[id(tensor)]
        for name, tensor in saved_tensors(module).items()
        if stored[id(tensor)] != name
    }


@torch.no_grad()
def restore_unsharded(net: str, module: nn.Module, checkpoint: Checkpoint) -> None:
    """Load what has no master, before DeepSpeed starts: frozen parameters, buffers and extra state."""
    keys = checkpoint.keys(net, "weights")
    for name, tensor in saved_tensors(module).items():
        if not (isinstance(tensor, nn.Parameter) and tensor.requires_grad):
            copy_into(tensor, checkpoint.tensor(keys[name]))
    for name, owner in extra_state_owners(module).items():
        if name in keys:
            owner.set_extra_state(unpack_extra_state(checkpoint.tensor(keys[name])))


@torch.no_grad()
def restore_shards(network: Network, checkpoint: Checkpoint, *, with_optimizer: bool) -> None:
    """Each rank reads the ranges that it owns now. The next step would undo a `load_state_dict`."""
    state, prefix = checkpoint.manifest.nets[network.name], f"{network.name}/{OPTIMIZER}"
    moments = {
        key.removeprefix(prefix).partition("/")[0] for key in checkpoint.layouts if key.startswith(prefix)
    }
    afresh = set()
    for number, master in enumerate(network.shards.masters):
        late_group = network.late_group_of_master.get(number)
        saved = state.optimizer_counters if late_group is None else network.late_groups[late_group].counters
        if not (with_optimizer and moments) or saved is None:
            afresh.add(number)
            continue
        counters = {name: master.new_tensor(value) for name, value in saved.items()}
        # Muon has made its state by now, which is not of the same kind for every master.
        made = network.optimizer.state.get(master)
        zeros = made or {name: torch.zeros_like(master) for name in sorted(moments)}
        network.optimizer.state[master] = zeros | counters
    for piece in network.shards.pieces:
        for kind, flat in _flats(network, piece.master).items():
            key = f"{network.name}/{kind}/{piece.name}"
            if kind == "ema" and key not in checkpoint.layouts:  # A new EMA, or a parameter that was frozen.
                key = f"{network.name}/weights/{piece.name}"
            if key in checkpoint.layouts and not (kind.startswith(OPTIMIZER) and piece.master in afresh):
                piece.within(flat).copy_(checkpoint.read(key, piece.start, piece.stop))
    network.shards.publish()
    if network.ema and checkpoint.keys(network.name, "ema"):
        network.ema.bias = min(network.ema.bias, state.ema_bias)
    network.updates, network.skipped = state.updates, state.skipped
    network.skipped_in_a_row = state.skipped_in_a_row
    internals.restore_loss_scaler(network.engine, state.loss_scaler)
