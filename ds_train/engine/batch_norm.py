"""`engine.sync_batch_norm`."""

import functools
import logging
from collections.abc import Iterable

from torch import nn

log = logging.getLogger(__name__)

PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def synchronise_batch_norm(nets: Iterable[nn.Module], *, cuda: bool) -> None:
    """In place, with the same parameters and names. A subclass stays: it would lose its own `forward`."""
    if not cuda:
        log.warning("engine.sync_batch_norm has no effect here: torch synchronises batch norm only on GPUs.")
        return
    converted = functools.cache(nn.SyncBatchNorm.convert_sync_batchnorm)  # A shared layer stays shared.
    for parent in [module for net in nets for module in net.modules()]:
        for name, layer in parent._modules.items():
            if layer is not None and type(layer) in PLAIN:
                setattr(parent, name, converted(layer))
            elif isinstance(layer, PLAIN):
                log.warning("engine.sync_batch_norm leaves %s (%s) as it is.", name, type(layer).__name__)
