"""Finds what a task's networks hold that the engine cannot train exactly, before the job starts.

Each check yields error messages instead of raising, so that the user sees all problems at once.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ds_train.config.schema import HALF_WEIGHTS, Engine
from ds_train.errors import UserError, first_few
from ds_train.storage.module_state import (
    as_stored,
    extra_state_owners,
    pack_extra_state,
    saved_tensors,
    unpack_extra_state,
)
from ds_train.storage.tensor_files import DTYPE_NAMES
from ds_train.task import Task

MAX_NORM_PROBLEM = (
    "max_norm writes to the rows that one rank looks up, which the other ranks would miss. Leave it out, and "
    "limit the norm of the layer's output."
)


def uninitialised_tensor_errors(task: Task) -> Iterator[str]:
    """Yield a message for each network or helper with lazy or meta tensors, whose values do not exist yet."""
    for net, module in {**task.helpers, **task.nets}.items():
        tensors = saved_tensors(module).items()
        if lazy := first_few([f"{net}.{name}" for name, tensor in tensors if nn.parameter.is_lazy(tensor)]):
            yield f"{lazy} of a lazy module has no shape yet. Call the network once in the constructor."
        elif empty := first_few([f"{net}.{name}" for name, tensor in tensors if tensor.is_meta]):
            yield f"{empty} is on the meta device, and has no values. Build the network on the CPU."


def unsupported_traits(task: Task, engine: Engine) -> Iterator[str]:
    """Yield a message, with the way out, for each kind of tensor, layer or sharing that cannot be trained.

    Call this after deciding which parameters are frozen.
    """
    names_by_problem = defaultdict(list)
    for net, module in task.nets.items():
        for name, tensor in saved_tensors(module).items():
            if problem := _problem_with_tensor(tensor, engine):
                names_by_problem[problem].append(f"{net}.{name}")
        for name, layer in module.named_modules(prefix=net):
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
                names_by_problem[MAX_NORM_PROBLEM].append(name)
        for name, owner in extra_state_owners(module).items():
            if problem := _problem_with_extra_state(owner):
                names_by_problem[problem].append(f"{net}.{name}")
    yield from (f"{first_few(names)}: {problem}" for problem, names in names_by_problem.items())
    yield from _shared_weight_problems(task, engine)


def _problem_with_tensor(tensor: Tensor, engine: Engine) -> str | None:
    """Return why this tensor cannot be trained or saved, or None if it can."""
    is_sharded = isinstance(tensor, nn.Parameter) and (tensor.requires_grad or engine.zero_stage == 3)
    if tensor.is_complex() and is_sharded:
        return (
            "DeepSpeed cannot train or shard a complex parameter. Keep torch.view_as_real of it as the "
            "parameter, and call torch.view_as_complex in forward."
        )
    if tensor.dtype == torch.float64 and tensor.requires_grad and engine.zero_stage:
        return (
            "ZeRO keeps trained weights in fp32, and this is float64. Convert it, or use engine.zero_stage=0."
        )
    if tensor.layout != torch.strided or as_stored(tensor).dtype not in DTYPE_NAMES:
        return (
            "a checkpoint cannot hold a sparse or quantised tensor. Make it a plain one or, if it is a "
            "constant, a buffer with persistent=False."
        )
    return None


def _problem_with_extra_state(owner: nn.Module) -> str | None:
    """Return why the module's extra state cannot be saved and restored, or None if it can."""
    if type(owner).set_extra_state is nn.Module.set_extra_state:
        return "the module has get_extra_state but no set_extra_state, so it could not be resumed. Add one."
    try:
        unpack_extra_state(pack_extra_state(owner.get_extra_state()))
    except UserError as error:
        return f"{error}. Let get_extra_state return tensors, numbers, text, and lists and dicts of them."
    return None


def _address(tensor: Tensor) -> int:
    """Return where the tensor's memory starts. For one without values, its storage stands in for that."""
    if (storage := tensor.untyped_storage()).device.type == "meta":
        return hash((storage._cdata, tensor.storage_offset()))
    return tensor.data_ptr()


def _shared_weight_problems(task: Task, engine: Engine) -> Iterator[str]:
    """Yield messages for parameters that share memory in a way that training would break.

    Each network keeps its own fp32 master copy of a weight, and would overwrite the other's updates.
    """
    # For each memory address: the network, the full name and the tensor of every parameter that starts there.
    by_address: dict[int, list[tuple[str, str, Tensor]]] = defaultdict(list)
    for net, module in {**task.nets, **task.helpers}.items():
        for name, parameter in module.named_parameters():
            if parameter.numel() and parameter.layout == torch.strided:
                by_address[_address(parameter)].append((net, f"{net}.{name}", parameter))
    frozen_may_be_shared = engine.zero_stage < 3 and engine.precision not in HALF_WEIGHTS
    between_nets, within_net = list[str](), list[str]()
    for sharers in by_address.values():
        if len(sharers) == 1:
            continue
        nets, names, _ = zip(*sharers, strict=True)
        is_trained = any(net in task.nets and parameter.requires_grad for net, _, parameter in sharers)
        if is_trained or (not frozen_may_be_shared and len(set(nets) & set(task.nets)) > 1):
            (between_nets if len(set(nets)) > 1 else within_net).append(" is ".join(names))
    if between_nets:
        yield (
            f"Two networks share a layer ({first_few(between_nets, 2)}), and each would overwrite the "
            "other's copy. Make them one network, whose loss depends on the step. A layer that neither "
            "trains can be a helper."
        )
    if within_net:
        yield (
            f"Two parameters share their memory ({first_few(within_net, 2)}), which sharding would undo. "
            "To tie them, assign the parameter itself: `second.weight = first.weight`."
        )
