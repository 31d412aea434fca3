"""The only file that touches DeepSpeed's private attributes. test_internals.py is its contract."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK
from deepspeed.runtime.zero.partitioned_param_coordinator import iter_params
from deepspeed.utils import z3_leaf_module
from torch import Tensor, nn

from ds_train.distributed.shards import Piece, Shards

SMALLEST_LOSS_SCALE = 2.0**-24
PIN = -1
"""Stage 3 releases a weight when no module is using it. No module has this number."""


def disable_shared_memory_collectives() -> None:
    """Keep DeepSpeed from compiling them on a CPU, which takes 45 s and leaves 69 MB per rank behind."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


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


@contextmanager
def gradients_divided_by(engine: Any, divisor: float) -> Iterator[None]:
    """Inside, a step at stages 1 to 3 divides the gradients by this too, before it measures and clips them.

    It also fixes the loss scale. DeepSpeed would raise that first, and divide by more than it had multiplied.
    """
    zero = engine.optimizer
    zero.external_loss_scale, zero.custom_loss_scaler = zero.loss_scale * divisor, True
    yield
    zero.custom_loss_scaler = False


def intercept_hooks(
    engine: Any, before_backward: Callable[[nn.Module], None], may_release: Callable[[nn.Module, bool], bool]
) -> None:
    """Stage 3 then tells when a backward pass enters a module, and asks before it releases one."""
    hooks = engine.optimizer.parameter_offload
    gather = hooks.pre_sub_module_backward_function
    after_forward, after_backward = (
        hooks.post_sub_module_forward_function,
        hooks.post_sub_module_backward_function,
    )

    def enter(module: nn.Module) -> None:
        before_backward(module)
        gather(module)

    hooks.pre_sub_module_backward_function = enter
    hooks.post_sub_module_forward_function = lambda module: (
        may_release(module, False) and after_forward(module)
    )
    hooks.post_sub_module_backward_function = lambda module: (
        may_release(module, True) and after_backward(module)
    )


def before_lone_gather(weight: Any, notify: Callable[[], None]) -> None:
    """Stage 3 gathers a weight by itself when code reads it outside its module."""
    gather = weight.all_gather

    def all_gather(*arguments: Any, **keywords: Any) -> Any:
        notify()
        return gather(*arguments, **keywords)

    weight.all_gather = all_gather


def hooked_module(node: Any) -> tuple[nn.Module | None, bool]:
    """Return the module that stage 3 gathers or releases at this node of a graph, and whether it gathers."""
    if hasattr(node, "pre_backward_function"):
        return node.module, True
    return node.module if hasattr(node, "post_backward_function") else None, False


def weights_gathered_for(module: nn.Module) -> Iterable[Any]:
    return iter_params(module, recurse=z3_leaf_module(module))


def is_whole(weight: Any) -> bool:
    return not hasattr(weight, "ds_status") or weight.ds_status.name == "AVAILABLE"


def stays_whole(weight: Any) -> bool:
    """Stage 3 keeps only small weights gathered from one module's call to the next."""
    return getattr(weight, "ds_persist", True)


def filter_block_hooks(engine: Any, is_wanted: Callable[[nn.Module], bool]) -> None:
    """Stage 3 reduces a whole block's gradients whenever any backward pass leaves it. This asks first."""
    for handle in engine.optimizer._leaf_module_hooks:
        hooks = handle.hooks_dict_ref()
        hooks[handle.id] = lambda block, *gradients, reduce=hooks[handle.id]: (
            reduce(block, *gradients) if is_wanted(block) else None
        )


def gather_now(weights: Iterable[Any]) -> None:
    for weight in weights:
        weight.all_gather()


def pin(weights: Iterable[Any]) -> None:
    for weight in weights:
        weight.ds_active_sub_modules.add(PIN)


def unpin(engine: Any, modules: Collection[nn.Module]) -> None:
    """Release these modules' weights, and leave the modules in a state that is the same on all ranks."""
    engine.optimizer.parameter_offload.release_backward_leftovers()
    for module in modules:
        module.applied_pre_backward_ref_cnt = 0  # type: ignore[assignment]
        for weight in weights_gathered_for(module):
            weight.ds_active_sub_modules.discard(PIN)
            if not (weight.ds_persist or weight.is_external_param or weight.ds_active_sub_modules):
                weight.partition()


def forget_trace(engine: Any) -> None:
    """Stage 3 then prefetches nothing, until it has recorded the order of the modules anew."""
    if not (coordinator := engine.optimizer.parameter_offload.get_param_coordinator()).is_invalid_trace():
        coordinator._invalidate_trace()


def defer_reduction(weights: Iterable[Any]) -> None:
    for weight in weights:
        weight.ds_grad_is_ready = False


def reduce_deferred(engine: Any, weights: list[Any], missing_gradient: Tensor | None) -> None:
    """Reduce the gradients of these gathered weights in the given order. None says that there are none."""
    for weight in weights:
        weight.ds_grad_is_ready = True
    if missing_gradient is None:
        return
    for weight in weights:
        if weight.grad is None:
            weight.grad = missing_gradient.to(weight).expand_as(weight).clone()
        engine.optimizer.reduce_ready_partitions_and_remove_grads(weight)
    engine.optimizer.independent_gradient_partition_epilogue()
