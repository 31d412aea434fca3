"""Finds this rank's share of a network's frozen parameters, for checkpoints."""

import math

from ds_train.checkpoint.write import Range
from ds_train.distributed.shards import even_share
from ds_train.engine.network import Network


def frozen_ranges(network: Network) -> list[Range]:
    """Return views of this rank's share of the frozen parameters. They stay valid for the whole job."""
    ranges, ranks = [], network.ranks
    for name, values in network.frozen.items():
        first, _ = even_share(math.prod(network.shapes[name]), ranks.rank, ranks.size)
        ranges.append(Range(f"{network.name}/weights/{name}", network.shapes[name], first, values))
    return ranges
