"""Finds this rank's share of a network's frozen parameters, for checkpoints."""

from torch import Tensor

from ds_train.checkpoint.write import Range
from ds_train.distributed.shards import even_share
from ds_train.engine import internals
from ds_train.engine.network import Network
from ds_train.engine.zero3.sharding import shard_range
from ds_train.storage.module_state import as_stored


def frozen_ranges(network: Network) -> list[Range]:
    """Return views of this rank's share of the frozen parameters. They stay valid for the whole job."""
    ranges = []
    for name, weight in network.module.named_parameters():
        if name not in network.trained:
            first, values = network.unrounded.get(name) or _share_in_use(weight, network)
            ranges.append(Range(f"{network.name}/weights/{name}", network.shapes[name], first, values))
    return ranges


def _share_in_use(weight: Tensor, network: Network) -> tuple[int, Tensor]:
    """Return the first element of this rank's share, and a view of it in the weight that training uses."""
    if network.stage == 3:
        own = shard_range(internals.whole_size(weight), network.ranks)
        return own.start, internals.shard_of(weight)[: len(own)]
    flat = as_stored(weight).flatten()
    first, end = even_share(len(flat), network.ranks.rank, network.ranks.size)
    return first, flat[first:end]
