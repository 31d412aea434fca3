"""Names what a task's networks hold that the engine cannot train exactly, before the job starts."""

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

MAX_NORM = (
    "max_norm writes to the rows that one rank looks up, which the other ranks would miss. Leave it out, and "
    "limit the norm of the layer's output."
)


def tensors_without_values(task: Task) -> Iterator[str]:
    """Yield a message for each network that cannot even be measured."""
    for net, module in {**task.helpers, **task.nets}.items():
        tensors = saved_tensors(module).items()
        if lazy := [f"{net}.{name}" for name, tensor in tensors if nn.parameter.is_lazy(tensor)]:
            yield f"{first_few(lazy)} of a lazy module has no shape yet. Call the network once in the constructor."
        elif empty := [f"{net}.{name}" for name, tensor in tensors if tensor.is_meta]:
            yield f"{first_few(empty)} is on the meta device, and has no values. Build the network on the CPU."


def unsupported_traits(task: Task, engine: Engine) -> Iterator[str]:
    """Yield a message for each cause, with the way out. What is frozen must be decided by now."""
    causes = defaultdict(list)
    for net, module in task.nets.items():
        for name, tensor in saved_tensors(module).items():
            if cause := _fault_of(tensor, engine):
                causes[cause].append(f"{net}.{name}")
        for name, layer in module.named_modules(prefix=net):
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
                causes[MAX_NORM].append(name)
        for name, owner in extra_state_owners(module).items():
            if cause := _fault_of_extra_state(owner):
                causes[cause].append(f"{net}.{name}")
    yield from (f"{first_few(names)}: {cause}" for cause, names in causes.items())
    yield from _shared_weights(task, engine)


def _fault_of(tensor: Tensor, engine: Engine) -> str | None:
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


def _fault_of_extra_state(owner: nn.Module) -> str | None:
    if type(owner).set_extra_state is nn.Module.set_extra_state:
        return "the module has get_extra_state but no set_extra_state, so it could not be resumed. Add one."
    try:
        unpack_extra_state(pack_extra_state(owner.get_extra_state()))
    except UserError as error:
        return f"{error}. Let get_extra_state return tensors, numbers, text, and lists and dicts of them."
    return None


def _shared_weights(task: Task, engine: Engine) -> Iterator[str]:
    """Each network has its own master copy of a weight, and would overwrite the other's updates."""
    holders: dict[int, list[tuple[str, str, Tensor]]] = defaultdict(list)
    for net, module in {**task.nets, **task.helpers}.items():
        for name, parameter in module.named_parameters():
            if parameter.numel() and parameter.layout == torch.strided:
                holders[parameter.data_ptr()].append((net, f"{net}.{name}", parameter))
    frozen_may_be_shared = engine.zero_stage < 3 and engine.precision not in HALF_WEIGHTS
    between_nets, within_net = list[str](), list[str]()
    for found in (found for found in holders.values() if len(found) > 1):
        nets, names, _ = zip(*found, strict=True)
        is_trained = any(net in task.nets and parameter.requires_grad for net, _, parameter in found)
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
            f"Two parameters share their memory ({first_few(within_net, 2)}), which sharding would undo. To tie "
            "them, assign the parameter itself: `second.weight = first.weight`."
        )
