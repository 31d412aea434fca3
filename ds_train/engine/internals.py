"""The only file that touches DeepSpeed's private attributes. test_internals.py is its contract."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK
from torch import Tensor

from ds_train.engine.shards import Piece, Shards

SMALLEST_LOSS_SCALE = 2.0**-24


def find_shards(engine: Any, names: dict[Tensor, str], rank: int) -> Shards:
    """`names` holds the trained parameters."""
    zero, stage = engine.optimizer, engine.zero_optimization_stage()
    if stage == 0:
        pieces = [Piece(name, 0, each.numel(), index, 0) for index, (each, name) in enumerate(names.items())]
        return Shards(list(names), pieces, publish=lambda: None, replicated=True)
    if stage < 3:
        pieces = list(_pieces_of_flat_groups(zero, names, rank))
        return Shards(list(zero.single_partition_of_fp32_groups), pieces, zero.update_lp_params)

    def publish() -> None:
        zero.empty_partition_cache()  # Gathered copies would go on serving the old values.
        for weights, master in zip(zero.fp16_partitioned_groups_flat, masters, strict=True):
            weights.data.copy_(master.data)
        zero.invalidate_secondary_tensor()  # So would the copies that ZeRO++ keeps on each node.

    masters = list(zero.fp32_partitioned_groups_flat)
    return Shards(masters, list(_pieces_of_split_parameters(zero, names, rank)), publish)


def merge_masters(engine: Any, rank: int) -> None:
    """Stages 1 and 2 keep a master copy even of fp32 weights on the same device. This drops the copy."""
    zero = engine.optimizer
    if engine.zero_optimization_stage() not in (1, 2) or zero.cpu_offload or zero.dtype != torch.float32:
        return
    groups = zip(zero.single_partition_of_fp32_groups, zero.parallel_partitioned_bit16_groups, strict=True)
    for master, shares in groups:
        master.data = shares[rank].data
    zero._link_all_hp_params()  # Its old views would keep the copies alive.


@contextmanager
def closing_calls() -> Iterator[None]:
    """Stage 3 lists the modules that are running, and would keep each one that a recomputation breaks off."""
    depth = len(FWD_MODULE_STACK)
    yield
    del FWD_MODULE_STACK[depth:]


def _pieces_of_flat_groups(zero: Any, names: dict[Tensor, str], rank: int) -> Iterator[Piece]:
    """Stages 1 and 2 lay a group end to end, and cut that into equal parts.

    The parameters' own `_hp_mapping` would be wrong under `round_robin_gradients`.
    """
    groups = zip(
        zero.round_robin_bit16_groups, zero.round_robin_bit16_offsets, zero.partition_size, strict=True
    )
    for master, (parameters, offsets, size) in enumerate(groups):
        for parameter, offset in zip(parameters, offsets, strict=True):
            first, end = max(offset, rank * size), min(offset + parameter.numel(), (rank + 1) * size)
            if first < end:
                yield Piece(names[parameter], first - offset, end - offset, master, first - rank * size)


def _pieces_of_split_parameters(zero: Any, names: dict[Tensor, str], rank: int) -> Iterator[Piece]:
    """Stage 3 cuts each parameter into equal parts, the last ones padded, and lays this rank's end to end."""
    for master, parameters in enumerate(zero.fp16_groups):
        offset = 0
        for parameter in parameters:
            size = parameter.ds_tensor.numel()
            first, end = rank * size, min((rank + 1) * size, parameter.ds_numel)
            if first < end:
                yield Piece(names[parameter], first, end, master, offset)
            offset += size


def let_loss_scale_fall(engine: Any, *, floor_is_set: bool) -> None:
    """A summed loss overflows fp16 even at a scale of 1, the lowest that DeepSpeed's config can state."""
    scaler = engine.optimizer.loss_scaler
    scaler.raise_error_at_min_scale = False  # The loop counts the skipped steps, and explains them.
    if not floor_is_set:
        scaler.min_scale = SMALLEST_LOSS_SCALE


def loss_scaler_state(engine: Any) -> dict[str, float]:
    """Empty without fp16. With a fixed scale it has only "cur_scale"."""
    scaler = vars(engine.optimizer.loss_scaler) if engine.fp16_enabled() else {}
    names = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
    return {name: scaler[name] for name in names if name in scaler}


def restore_loss_scaler(engine: Any, state: dict[str, float]) -> None:
    """Only a dynamic scale has a history. A fixed one is what the config says now."""
    if engine.fp16_enabled() and engine.optimizer.loss_scaler.dynamic and "cur_iter" in state:
        vars(engine.optimizer.loss_scaler).update(state)
