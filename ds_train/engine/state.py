"""Saves one network's training state to a checkpoint, and restores it.

A checkpoint stores each tensor under the key `<net>/<kind>/<parameter>`, where the kind is "weights", "ema"
(their moving average) or "optimizer.<moment>", such as Adam's "exp_avg". Each rank writes and reads only the
ranges of elements that it owns, so a run can resume on another number of ranks or at another ZeRO stage.

Trained weights are saved from the masters, which are the optimizer's flat fp32 shards (see
distributed/shards.py). Frozen parameters, buffers and extra state have no master, and are handled apart.
"""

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

OPTIMIZER_PREFIX = "optimizer."


def _is_counter(name: str, value: Any, master: Tensor) -> bool:
    """Return whether this optimizer state is one number, such as Adam's step, and not one per element."""
    return name == "step" or not isinstance(value, Tensor) or value.shape != master.shape


def _tensors_by_kind(network: Network, index: int) -> dict[str, Tensor]:
    """Return the master at `index`, its EMA and its optimizer moments, which all have the same layout."""
    master = network.shards.masters[index]
    tensors = {"weights": master} | ({"ema": network.ema.values[index]} if network.ema else {})
    for name, value in network.optimizer.state.get(master, {}).items():
        if not _is_counter(name, value, master):
            tensors[OPTIMIZER_PREFIX + name] = value
    return tensors


def ranges_to_save(network: Network, ranks: Ranks) -> Iterator[Range]:
    """Yield views of everything that this rank saves. Over all ranks they cover each element once."""
    for piece in network.shards.pieces:
        first, end = 0, piece.stop - piece.start
        if network.shards.replicated:
            first, end = even_share(end, ranks.rank, ranks.size)
        for kind, flat in _tensors_by_kind(network, piece.master).items():
            key, shape = f"{network.name}/{kind}/{piece.name}", network.shapes[piece.name]
            yield Range(key, shape, piece.start + first, piece.within(flat)[first:end])
    for name, values in network.frozen.items():
        first, _ = even_share(math.prod(network.shapes[name]), ranks.rank, ranks.size)
        yield Range(f"{network.name}/weights/{name}", network.shapes[name], first, values)
    if ranks.is_first:
        buffers = saved_buffers(network.module)
        unsharded = {name: as_stored(getattr(owner, attribute)) for name, owner, attribute in buffers}
        for name, owner in extra_state_owners(network.module).items():
            unsharded[name] = pack_extra_state(owner.get_extra_state())
        for name, tensor in unsharded.items():
            yield Range(f"{network.name}/weights/{name}", tuple(tensor.shape), 0, tensor.flatten())


def net_state(network: Network, optimizer: str, argument: str | None) -> NetState:
    """Return the network's entry in a checkpoint's manifest: its counters and all else that is no tensor.

    `optimizer` is the optimizer's registered name, and `argument` is the argument of the task's constructor
    that received the network.
    """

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
        ema_bias=network.ema.initial_share if network.ema else 0.0,
        argument=argument,
        aliases=_aliases(network.module),
    )


def _aliases(module: nn.Module) -> dict[str, str]:
    """Map each further name of a tensor to the name that it is stored under.

    Tied parameters have several names, as do the buffers of a module that is registered twice.
    """
    stored_names = {id(getattr(owner, attribute)): name for name, owner, attribute in saved_buffers(module)}
    stored_names |= {id(parameter): name for name, parameter in module.named_parameters()}
    return {
        name: stored_names[id(tensor)]
        for name, tensor in saved_tensors(module).items()
        if stored_names[id(tensor)] != name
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
    """Load this rank's pieces of the weights, the EMA and the optimizer's state. All ranks must call this.

    It writes to the masters, because the next step would undo a `load_state_dict` on the module.
    """
    state, prefix = checkpoint.manifest.nets[network.name], f"{network.name}/{OPTIMIZER_PREFIX}"
    optimizer_keys = [key.removeprefix(prefix) for key in checkpoint.layouts if key.startswith(prefix)]
    moment_names = {key.partition("/")[0] for key in optimizer_keys}
    fresh_masters = set()  # The optimizer starts from scratch for these.
    for number, master in enumerate(network.shards.masters):
        late_group = network.late_group_of_master.get(number)
        saved = state.optimizer_counters if late_group is None else network.late_groups[late_group].counters
        if not with_optimizer or saved is None or not (moment_names or saved):
            fresh_masters.add(number)
            continue
        counters = {name: master.new_tensor(value) for name, value in saved.items()}
        # Muon has already created its state, whose moments differ from master to master.
        existing = network.optimizer.state.get(master)
        moments = existing or {name: torch.zeros_like(master) for name in sorted(moment_names)}
        network.optimizer.state[master] = moments | counters
    for piece in network.shards.pieces:
        for kind, flat in _tensors_by_kind(network, piece.master).items():
            key = f"{network.name}/{kind}/{piece.name}"
            if kind == "ema" and key not in checkpoint.layouts:
                # The EMA is new or the parameter was frozen, so its average starts from the weights.
                key = f"{network.name}/weights/{piece.name}"
            starts_fresh = kind.startswith(OPTIMIZER_PREFIX) and piece.master in fresh_masters
            if key in checkpoint.layouts and not starts_fresh:
                piece.within(flat).copy_(checkpoint.read(key, piece.start, piece.stop))
    network.shards.publish()
    if network.ema and checkpoint.keys(network.name, "ema"):
        network.ema.initial_share = min(network.ema.initial_share, state.ema_bias)
    network.updates, network.skipped = state.updates, state.skipped
    network.skipped_in_a_row = state.skipped_in_a_row
    internals.restore_loss_scaler(network.engine, state.loss_scaler)
