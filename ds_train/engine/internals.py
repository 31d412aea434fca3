"""Holds every use of DeepSpeed's private attributes. Run test_internals.py first when its version changes.

These terms recur:

    master     a flat fp32 tensor of this rank's pieces of parameters, which the optimizer updates
    gather     at ZeRO-3, to assemble a whole weight from the shards of all ranks
    release    to free a gathered weight again, keeping only this rank's shard
    reduce     to average a gradient over the ranks
    leaf       a block that ZeRO-3 gathers and reduces as one, without hooks on its children

DeepSpeed calls the forward pass's weights "fp16" or "bit16" whatever their dtype. zero3/gathering.py explains
ZeRO-3's hooks, and is the main user of the functions from `intercept_hooks` on.
"""

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.runtime import keep_in_fp32
from deepspeed.runtime.comm import coalesced_collectives
from deepspeed.runtime.engine import CASTABLE_DTYPES
from deepspeed.runtime.zero import stage3, stage_1_and_2
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK
from deepspeed.runtime.zero.partition_parameters import MultipleAllGatherHandles, ZeroParamStatus
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator, iter_params
from deepspeed.runtime.zero.utils import is_quantized_partition
from deepspeed.runtime.zero.weight_quantizer import ZeROWeightQuantizer
from deepspeed.utils import groups, z3_leaf_module
from torch import Tensor, nn

from ds_train.distributed.shards import Piece, Shards

SMALLEST_LOSS_SCALE = 2.0**-24
"""The floor of fp16's loss scale, which multiplies the loss so that small gradients do not underflow."""
PIN_ID = -1
"""A made-up module id that keeps a weight gathered.

ZeRO-3 lists the ids of the modules that are using a weight, and releases it only when none is left.
"""


def disable_shared_memory_collectives() -> None:
    """Keep DeepSpeed from compiling its CPU collectives, which takes 45 s and leaves 69 MB per rank."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def parameter_sharder(settings: dict[str, Any], half: torch.dtype | None) -> Callable[[Tensor], None]:
    """Return a function that keeps only this rank's range of a parameter on the device, for ZeRO-3."""
    deepspeed.init_distributed(dist_init_required=False)
    sharder = deepspeed.zero.Init(
        nn.Module(),
        config_dict_or_path=copy.deepcopy(settings),
        dtype=half or torch.float32,
        zero_param_parallel_group=groups._get_zero_param_intra_parallel_group(),
    )

    def shard(parameter: Any) -> None:
        sharder._convert_to_deepspeed_param(parameter)
        parameter.partition()
        parameter.ds_secondary_tensor = None  # ZeRO++ has just copied more than our range, which is not set.

    return shard


def parameter_dtypes(model: nn.Module, settings: dict[str, Any], half: torch.dtype | None) -> dict[Any, Any]:
    """Map each parameter to the dtype in which ZeRO-3 keeps it. Some libraries ask to keep layers in fp32."""
    pattern, in_fp32 = keep_in_fp32.keep_in_fp32_pattern(model, None, half), set()
    if pattern and "offload_param" not in settings["zero_optimization"]:
        in_fp32 = {tensor for _, tensor, _ in keep_in_fp32.tensors_to_keep_in_fp32(model, pattern)}
    return {
        parameter: (torch.float32 if parameter in in_fp32 else half)
        if half and parameter.dtype in CASTABLE_DTYPES
        else parameter.dtype
        for parameter in model.parameters()
    }


def find_shards(engine: Any, names: dict[Tensor, str], rank: int) -> Shards:
    """Return this rank's masters and the pieces in them. `names` maps each trained parameter to its name."""
    zero, stage = engine.optimizer, engine.zero_optimization_stage()
    if stage == 0:
        pieces = [Piece(names[weight], 0, weight.numel(), index, 0) for index, weight in enumerate(names)]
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
    """Make the masters share their memory with the weights, where both are fp32 and on the same device.

    Stages 1 and 2 would otherwise keep a second, identical copy.
    """
    zero = engine.optimizer
    if engine.zero_optimization_stage() not in (1, 2) or zero.cpu_offload or zero.dtype != torch.float32:
        return
    pairs = zip(zero.single_partition_of_fp32_groups, zero.parallel_partitioned_bit16_groups, strict=True)
    for master, shares in pairs:
        master.data = shares[rank].data
    zero._link_all_hp_params()  # DeepSpeed's old views of the masters would keep the copies alive.


def reduce_buckets_in_place(engine: Any) -> None:
    """Keep stages 1 and 2 from copying a bucket of gradients before they reduce it.

    They cut the bucket up by the ranks that own its parts, and concatenate those again.
    """
    if engine.zero_optimization_stage() not in (1, 2):
        return
    concatenate = engine.optimizer.flatten

    def flatten(parts: list[Tensor]) -> Tensor:
        first, length = parts[0], 0
        for part in parts:
            is_next = part.storage_offset() == first.storage_offset() + length and part.is_contiguous()
            if not (is_next and part.untyped_storage()._cdata == first.untyped_storage()._cdata):
                return concatenate(parts)
            length += part.numel()
        return first.as_strided([length], [1])

    engine.optimizer.flatten = flatten


def share_weights_in_place_on_cpus() -> None:
    """Make stages 1 and 2 broadcast each rank's new weights, since Gloo's all-gather copies them twice."""

    def share(partitioned_param_groups: list[list[Tensor]], **_: Any) -> None:
        shares = [(rank, share) for group in partitioned_param_groups for rank, share in enumerate(group)]
        for work in [torch.distributed.broadcast(share, rank, async_op=True) for rank, share in shares]:
            work.wait()  # type: ignore[union-attr]

    stage_1_and_2.all_gather_dp_groups = share


def measure_gradients_with(engine: Any, norm_of: Callable[[list[Tensor]], Tensor]) -> None:
    """Make stages 1 to 3 get the gradient's norm from `norm_of`, which is given this rank's shards of it.

    With an offloaded optimizer nothing changes, since DeepSpeed then measures during the backward pass.
    """
    zero, stage = engine.optimizer, engine.zero_optimization_stage()

    def norm() -> Tensor:
        return norm_of([shard for group in zero.averaged_gradients.values() for shard in group])

    if stage == 3 and not zero.offload_optimizer:
        zero._get_norm_groups = lambda: [norm()]
    elif stage in (1, 2) and not zero.cpu_offload:
        zero.scaled_global_norm = norm


@contextmanager
def module_stack_restored() -> Iterator[None]:
    """Remove whatever this block leaves on ZeRO-3's stack of running modules.

    Activation checkpointing breaks off a recomputation early, and the modules that it was in would stay on
    that stack for ever.
    """
    depth = len(FWD_MODULE_STACK)
    yield
    del FWD_MODULE_STACK[depth:]


def _pieces_of_flat_groups(zero: Any, names: dict[Tensor, str], rank: int) -> Iterator[Piece]:
    """Yield this rank's pieces at stages 1 and 2, which concatenate a group and cut it into equal parts.

    The parameters' own `_hp_mapping` is not used, since it is wrong under `round_robin_gradients`.
    """
    flats = zip(
        zero.round_robin_bit16_groups, zero.round_robin_bit16_offsets, zero.partition_size, strict=True
    )
    for master, (parameters, offsets, size) in enumerate(flats):
        for parameter, offset in zip(parameters, offsets, strict=True):
            first, end = max(offset, rank * size), min(offset + parameter.numel(), (rank + 1) * size)
            if first < end:
                yield Piece(names[parameter], first - offset, end - offset, master, first - rank * size)


def _pieces_of_split_parameters(zero: Any, names: dict[Tensor, str], rank: int) -> Iterator[Piece]:
    """Yield this rank's pieces at stage 3, which cuts each parameter into equal parts.

    The last parts are padded. A master holds this rank's part of each of its parameters, end to end.
    """
    for master, parameters in enumerate(zero.fp16_groups):
        offset = 0
        for parameter in parameters:
            size = parameter.ds_tensor.numel()
            first, end = rank * size, min((rank + 1) * size, parameter.ds_numel)
            if first < end:
                yield Piece(names[parameter], first, end, master, offset)
            offset += size


def let_loss_scale_fall(engine: Any, *, floor_is_set: bool) -> None:
    """Let fp16's loss scale fall below 1, unless the user has set a minimum, and never raise at the minimum.

    A summed loss overflows fp16 even at a scale of 1, which is the lowest that DeepSpeed's config can state.
    """
    scaler = engine.optimizer.loss_scaler
    scaler.raise_error_at_min_scale = False  # The loop counts the skipped steps, and explains them.
    if not floor_is_set:
        scaler.min_scale = SMALLEST_LOSS_SCALE


def loss_scaler_state(engine: Any) -> dict[str, float]:
    """Return the state of fp16's loss scaler. It is empty without fp16, and just "cur_scale" if fixed."""
    scaler = vars(engine.optimizer.loss_scaler) if engine.fp16_enabled() else {}
    names = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
    return {name: scaler[name] for name in names if name in scaler}


def restore_loss_scaler(engine: Any, state: dict[str, float]) -> None:
    """Put back the state of a dynamic loss scaler. A fixed scale keeps the value that the config gives."""
    if engine.fp16_enabled() and engine.optimizer.loss_scaler.dynamic and "cur_iter" in state:
        vars(engine.optimizer.loss_scaler).update(state)


@contextmanager
def gradients_divided_by(engine: Any, divisor: float) -> Iterator[None]:
    """Make a step inside this block divide the gradients by `divisor`, before it measures and clips them.

    This is for stages 1 to 3. It also holds the loss scale that the step divides by. DeepSpeed would raise
    the scale first, and then divide by more than it had multiplied the loss by.
    """
    zero = engine.optimizer
    zero.external_loss_scale, zero.custom_loss_scaler = zero.loss_scale * divisor, True
    yield
    zero.custom_loss_scaler = False


def intercept_hooks(
    engine: Any, before_backward: Callable[[nn.Module], None], may_release: Callable[[nn.Module, bool], bool]
) -> None:
    """Put two callbacks in front of ZeRO-3's hooks.

    `before_backward(module)` runs when a backward pass enters a module, before its weights are gathered.
    `may_release(module, after_backward)` runs when either pass leaves a module, and can veto their release.
    """
    hooks = engine.optimizer.parameter_offload
    gather = hooks.pre_sub_module_backward_function
    release_after_forward = hooks.post_sub_module_forward_function
    release_after_backward = hooks.post_sub_module_backward_function

    def enter(module: nn.Module) -> None:
        before_backward(module)
        gather(module)

    hooks.pre_sub_module_backward_function = enter
    hooks.post_sub_module_forward_function = lambda module: (
        may_release(module, False) and release_after_forward(module)
    )
    hooks.post_sub_module_backward_function = lambda module: (
        may_release(module, True) and release_after_backward(module)
    )


def notify_before_direct_gather(weight: Any, notify: Callable[[], None]) -> None:
    """Call `notify` before ZeRO-3 gathers this weight alone, as it does for a read outside its module."""
    gather = weight.all_gather

    def all_gather(*arguments: Any, **keywords: Any) -> Any:
        notify()
        return gather(*arguments, **keywords)

    weight.all_gather = all_gather


def hooked_module(node: Any) -> tuple[nn.Module | None, bool]:
    """Return the module whose ZeRO-3 hook is at this autograd node, if any, and whether the hook gathers.

    In the backward pass, the hook at a module's outputs gathers and the one at its inputs releases.
    """
    if hasattr(node, "pre_backward_function"):
        return node.module, True
    return (node.module if hasattr(node, "post_backward_function") else None), False


def weights_gathered_for(module: nn.Module) -> Iterable[Any]:
    """Return the weights that ZeRO-3 gathers to call a module: its own and, for a leaf, its children's."""
    return iter_params(module, recurse=z3_leaf_module(module))


def is_gathered(weight: Any) -> bool:
    """Return whether this rank has all of the weight now. Below ZeRO-3 it always does."""
    return not hasattr(weight, "ds_status") or weight.ds_status.name == "AVAILABLE"


def stays_gathered(weight: Any) -> bool:
    """Return whether the weight stays whole between calls of its module. At ZeRO-3 only small ones do."""
    return getattr(weight, "ds_persist", True)


def filter_block_hooks(engine: Any, is_wanted: Callable[[nn.Module], bool]) -> None:
    """Let ZeRO-3 reduce a leaf's gradients only if `is_wanted(block)`.

    By itself it reduces them whenever any backward pass leaves the block.
    """
    for handle in engine.optimizer._leaf_module_hooks:
        hooks = handle.hooks_dict_ref()
        hooks[handle.id] = lambda block, *gradients, reduce=hooks[handle.id]: (
            reduce(block, *gradients) if is_wanted(block) else None
        )


def take_over_persistent_gathers(engine: Any) -> list[Any]:
    """Return the small weights that stay gathered, and stop ZeRO-3 from gathering them after each step."""
    weights, engine.optimizer.persistent_parameters = engine.optimizer.persistent_parameters, []
    return weights


def shard_of(weight: Any) -> Tensor:
    """Return this rank's flat, padded shard of a weight at ZeRO-3. It may be offloaded to the CPU."""
    return weight.ds_tensor


def whole_size(weight: Any) -> int:
    """Return the number of elements of a weight that ZeRO-3 has sharded."""
    return weight.ds_numel


def is_stored_quantised(weight: Any) -> bool:
    """Return whether ZeRO++ stores this frozen weight's shard as integers with scales."""
    return is_quantized_partition(weight.ds_tensor)


def set_gathered(weight: Any, shards: Tensor) -> None:
    """Make a weight whole from the shards of all ranks, (ranks, shard), as a gather by ZeRO-3 would."""
    weight.data = shards.view(-1)[: weight.ds_numel].view(weight.ds_shape)
    weight.ds_status = ZeroParamStatus.AVAILABLE


def pin(weights: Iterable[Any]) -> None:
    """Keep ZeRO-3 from releasing these weights until `unpin`."""
    for weight in weights:
        weight.ds_active_sub_modules.add(PIN_ID)


def unpin(engine: Any, modules: Collection[nn.Module]) -> None:
    """Release these modules' weights, and leave the modules in a state that is the same on all ranks."""
    engine.optimizer.parameter_offload.release_backward_leftovers()
    for module in modules:
        module.applied_pre_backward_ref_cnt = 0  # type: ignore[assignment]
        for weight in weights_gathered_for(module):
            weight.ds_active_sub_modules.discard(PIN_ID)
            if not (weight.ds_persist or weight.is_external_param or weight.ds_active_sub_modules):
                weight.partition()


def new_trace(engine: Any) -> Any:
    """Return an empty trace: ZeRO-3's record of the order of modules in a pass, by which it prefetches."""
    hooks = engine.optimizer.parameter_offload
    return PartitionedParameterCoordinator(
        prefetch_bucket_sz=hooks._prefetch_bucket_sz,
        max_reuse_distance_in_numel=hooks._max_reuse_distance_in_numel,
        max_available_parameters_in_numel=hooks._max_available_parameters_in_numel,
        allgather_stream=hooks._DeepSpeedZeRoOffload__allgather_stream,
        inflight_param_registry=hooks._DeepSpeedZeRoOffload__inflight_param_registry,
        timers=hooks.timers,
        zero_quantized_weights=hooks.zero_quantized_weights,
        zero_quantized_nontrainable_weights=hooks.zero_quantized_nontrainable_weights,
    )


def begin_trace(engine: Any, trace: Any) -> None:
    """Make ZeRO-3 follow this trace from its start, or record it if it is empty. All ranks must call this.

    It takes the place of DeepSpeed's own hook, which runs only for the engine whose forward is called.
    """
    hooks = engine.optimizer.parameter_offload
    hooks.fwd_pre_hook.remove()
    hooks.release_backward_leftovers()
    # Gathers have their own stream, which must not read shards that a step or the EMA is still writing.
    if (stream := hooks._DeepSpeedZeRoOffload__allgather_stream) is not None:
        stream.wait_stream(deepspeed.get_accelerator().current_stream())
    hooks.param_coordinator = trace
    trace.reset_step()


def forget_trace(engine: Any) -> None:
    """Discard the current trace. ZeRO-3 prefetches nothing until it has recorded it again."""
    if not (coordinator := engine.optimizer.parameter_offload.get_param_coordinator()).is_invalid_trace():
        coordinator._invalidate_trace()


def defer_reduction(weights: Iterable[Any]) -> None:
    """Keep ZeRO-3 from reducing these weights' gradients until `reduce_deferred`."""
    for weight in weights:
        weight.ds_grad_is_ready = False


def reduce_deferred(engine: Any, weights: list[Any], missing_gradient: Tensor | None) -> None:
    """End the deferral, and reduce the gradients of these gathered weights in the given order.

    The scalar `missing_gradient` fills in for a weight without a gradient. If it is None, there was no
    backward pass and nothing is reduced. All ranks must call this with the same weights.
    """
    for weight in weights:
        weight.ds_grad_is_ready = True
    if missing_gradient is None:
        return
    for weight in weights:
        if weight.grad is None:
            weight.grad = missing_gradient.to(weight).expand_as(weight).clone()
        engine.optimizer.reduce_ready_partitions_and_remove_grads(weight)
    engine.optimizer.independent_gradient_partition_epilogue()


def quantise_gathers_only_of(weights: Collection[Any], is_quantisable: Callable[[Any], bool]) -> None:
    """Make ZeRO++ send those of these weights that are not `is_quantisable` as they are."""

    def split(gather: Callable[..., Any], bucket: list[Any], quantize: bool = False) -> Any:
        parts: dict[bool, list[Any]] = {False: [], True: []}
        for weight in bucket:
            parts[quantize and is_quantisable(weight)].append(weight)
        return MultipleAllGatherHandles([gather(part, quantize=flag) for flag, part in parts.items() if part])

    for weight in weights:
        weight.all_gather_coalesced = functools.partial(split, weight.all_gather_coalesced)


def quantise_reductions_only_of(is_quantisable: Callable[[Tensor], bool]) -> None:
    """Make ZeRO++ reduce the gradients that are not `is_quantisable` as they are, in all engines."""

    def reduce(gradients: list[Tensor], process_groups: Any) -> list[Tensor]:
        plain = [gradient for gradient in gradients if not is_quantisable(gradient)]
        plain_shards = iter(coalesced_collectives.reduce_scatter_coalesced(plain) if plain else [])
        return [
            # Quantising may hide NaN or infinity. This zero is NaN then, so that the step is skipped.
            coalesced_collectives.all_to_all_quant_reduce([gradient], process_groups)[0]
            + 0 * gradient.abs().amax()
            if is_quantisable(gradient)
            else next(plain_shards)
            for gradient in gradients
        ]

    stage3.all_to_all_quant_reduce = reduce


def replace_quantiser_kernels(kernels: Any) -> None:
    """Make ZeRO++ call this object instead of compiling its CUDA kernels."""
    ZeROWeightQuantizer.backend_module = coalesced_collectives.quantizer_module = kernels
