"""Implements `engine.sync_batch_norm`, which computes batch-norm statistics over all ranks."""

import functools
import logging
from collections.abc import Iterable

from torch import nn

log = logging.getLogger(__name__)

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def synchronise_batch_norm(nets: Iterable[nn.Module], *, cuda: bool) -> None:
    """Replace the networks' batch-norm layers with `nn.SyncBatchNorm`, keeping their parameters and names.

    A subclass is left alone with a warning, since it would lose its own `forward`.
    """
    if not cuda:
        log.warning("engine.sync_batch_norm has no effect here: torch synchronises batch norm only on GPUs.")
        return
    converted = functools.cache(nn.SyncBatchNorm.convert_sync_batchnorm)  # A shared layer stays shared.
    for parent in [module for net in nets for module in net.modules()]:
        for name, layer in parent._modules.items():
            if layer is not None and type(layer) in BATCH_NORMS:
                setattr(parent, name, converted(layer))
            elif isinstance(layer, BATCH_NORMS):
                log.warning("engine.sync_batch_norm leaves %s (%s) as it is.", name, type(layer).__name__)
