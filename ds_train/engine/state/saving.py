"""Collects this rank's part of a network's training state, for a checkpoint."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ds_train.checkpoint.manifest import LateGroup, NetState
from ds_train.checkpoint.write import Range
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.shards import even_share
from ds_train.engine import internals
from ds_train.engine.network import Network
from ds_train.storage.module_state import (
    as_stored,
    extra_state_owners,
    pack_extra_state,
    saved_buffers,
    saved_tensors,
)

OPTIMIZER_PREFIX = "optimizer."


def _is_counter(name: str, value: Any, master: Tensor) -> bool:
    """Return whether this optimizer state is one number, such as Adam's step, and not one per element."""
    return name == "step" or not isinstance(value, Tensor) or value.shape != master.shape


def tensors_by_kind(network: Network, index: int) -> dict[str, Tensor]:
    """Return the master at `index`, its EMA and its optimizer moments, which all have the same layout."""
    master = network.shards.masters[index]
    tensors = {"weights": master} | ({"ema": network.ema.values[index]} if network.ema else {})
    for name, value in network.optimizer.state.get(master, {}).items():
        if not _is_counter(name, value, master):
            tensors[OPTIMIZER_PREFIX + name] = value
    return tensors


def ranges_to_save(network: Network, ranks: Ranks) -> Iterator[Range]:
    """Yield views of what this rank saves of all but the frozen parameters. All ranks cover it once."""
    for piece in network.shards.pieces:
        first, end = 0, piece.stop - piece.start
        if network.shards.replicated:
            first, end = even_share(end, ranks.rank, ranks.size)
        for kind, flat in tensors_by_kind(network, piece.master).items():
            key, shape = f"{network.name}/{kind}/{piece.name}", network.shapes[piece.name]
            yield Range(key, shape, piece.start + first, piece.within(flat)[first:end])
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
