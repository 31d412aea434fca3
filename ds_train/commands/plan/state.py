"""The bytes of the model's state on one rank, as DeepSpeed lays it out."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ds_train.config.deepspeed_json import lookup
from ds_train.config.deepspeed_settings import derive_settings
from ds_train.config.schema import HALF_WEIGHTS, Config
from ds_train.optim.groups import parameter_groups
from ds_train.optim.muon import Muon
from ds_train.storage.module_state import saved_buffers
from ds_train.task import Task


@dataclass(frozen=True)
class Net:
    """In elements, but for the buffers."""

    name: str
    trained: int
    frozen: int
    moments: int
    averaged: int
    buffer_bytes: int
    saved_buffer_bytes: int
    name_bytes: int
    sizes: list[int]
    """Of each parameter."""


@dataclass(frozen=True)
class State:
    """On the GPU, between the last backward pass and the optimizer's step."""

    weights: int
    gradients: int
    optimizer: int
    ema: int
    host: int
    """What stays in the node's own memory."""
    in_passes: int
    """More during the passes: gathered weights, and gradients on their way."""
    in_step: int
    """More during the optimizer's step."""
    unsharded: int
    """At the start, DeepSpeed moves each network to the GPU whole, before it shards or offloads it."""


def count_nets(config: Config, task: Task) -> list[Net]:
    """It freezes what the config freezes."""
    nets = []
    for name, module in task.nets.items():
        moments = _moments(config, name, module)
        trained = sum(each.numel() for each in module.parameters() if each.requires_grad)
        has_ema = config.ema and (config.ema.nets is None or name in config.ema.nets)
        nets.append(
            Net(
                name,
                trained,
                frozen=sum(each.numel() for each in module.parameters()) - trained,
                moments=moments,
                averaged=trained if has_ema else 0,
                buffer_bytes=sum(each.nbytes for each in module.buffers()),
                saved_buffer_bytes=sum(getattr(owner, own).nbytes for _, owner, own in saved_buffers(module)),
                name_bytes=sum(len(f"{name}/weights/{own}") for own, _ in module.named_parameters()),
                sizes=[each.numel() for each in module.parameters()],
            )
        )
    return nets


def _moments(config: Config, name: str, module: nn.Module) -> int:
    """The optimizer shows what it keeps for each element, in one step on a stand-in."""
    optim = config.optim.of(name)
    groups = parameter_groups(name, module, optim)
    elements = sum(each.numel() for group in groups for each in group["params"])
    if isinstance(muon := optim.optimizer.build(params=[dict(each) for each in groups], on_gpu=False), Muon):
        return 2 * elements - sum(each.numel() for each in muon.matrices)
    stand_in = nn.Parameter(torch.ones(7))
    stand_in.grad = torch.ones(7)
    (optimizer := optim.optimizer.build(params=[groups[0] | {"params": [stand_in]}], on_gpu=False)).step()
    kept = optimizer.state[stand_in].values()
    return elements * sum(isinstance(each, Tensor) and each.shape == stand_in.shape for each in kept)


def helper_bytes(task: Task) -> int:
    tensors = {each for helper in task.helpers.values() for each in (*helper.parameters(), *helper.buffers())}
    return sum(each.nbytes for each in tensors)


def checkpoint_bytes(config: Config, nets: Sequence[Net], ranks: int) -> int:
    """With the entries of each tensor in the manifest, and in the file of each rank that has a part of it."""
    total = 0
    for net in nets:
        elements = net.trained + net.frozen + net.moments + net.averaged
        files = 1 if config.engine.zero_stage in (1, 2) and not net.frozen else ranks
        entries = len(net.sizes) * (100 + 80 * files) + net.name_bytes * (1 + 2 * files)
        total += 4 * elements + net.saved_buffer_bytes + entries * elements // (net.trained + net.frozen)
    return total


def state_of(config: Config, nets: Sequence[Net], helpers: int, ranks: int) -> State:
    """Below stage 3 only the network of the step has gradients, so the largest counts."""
    each = [_state_of_net(config, net, ranks) for net in nets]
    return State(
        weights=sum(state.weights for state in each) + helpers,
        gradients=(sum if config.engine.zero_stage == 3 else max)([state.gradients for state in each]),
        optimizer=sum(state.optimizer for state in each),
        ema=sum(state.ema for state in each),
        host=sum(state.host for state in each),
        in_passes=(sum if config.engine.zero_stage == 3 else max)([state.in_passes for state in each]),
        in_step=max(state.in_step for state in each),
        unsharded=max(state.unsharded for state in each),
    )


def _state_of_net(config: Config, net: Net, ranks: int) -> State:
    engine, stage = config.engine, config.engine.zero_stage
    settings = derive_settings(config, net.name, parameters=net.trained, ranks=ranks, cuda=True)

    def zero(key: str, default: float = 1e9) -> int:
        given = (lookup(settings, f"zero_optimization.{prefix}{key}") for prefix in ("stage3_", ""))
        return int(next((value for value in given if value is not None), default))

    width = 2 if engine.precision in HALF_WEIGHTS else 4
    summed = 4 if lookup(settings, "data_types.grad_accum_dtype") == "fp32" else width
    sharing, offloaded = ranks if stage else 1, engine.offload in ("optimizer", "all")
    share, bucket = net.trained // sharing, width * zero("reduce_bucket_size")
    unsharded = width * (net.trained + net.frozen)
    weights = unsharded // (ranks if stage == 3 else 1)
    weights_are_masters = width == 4 and not offloaded
    optimizer = 4 * (net.moments // sharing + (0 if weights_are_masters else share))
    ema, host = (
        4 * net.averaged // sharing,
        4 * net.frozen // ranks,
    )  # Checkpoints keep the frozen ones exact.

    whole, own = (width * net.trained, 0) if stage < 2 else (0, summed * share)
    in_passes, in_step = 0, 4 * min(share, zero("sub_group_size") if stage == 3 else share)
    kept = 0
    if stage == 2:
        in_passes = bucket * (1 + zero("overlap_comm"))
    elif stage == 3:  # Small weights stay gathered, and others if they are needed again soon.
        small = sum(size for size in net.sizes if size <= zero("param_persistence_threshold", 1e5))
        reused = max(zero("max_reuse_distance"), zero("max_live_parameters")) + max(net.sizes)
        kept, in_passes = width * small, width * min(sum(net.sizes) - small, reused)
    if offloaded:
        staged = own if stage == 3 else width * share + summed * share * (stage == 2)
        host += optimizer + ema + 4 * share + staged
        passage = width * max(net.sizes) * (stage < 3)  # Gradients cross in a buffer on each side.
        host, own = host + passage, passage
        optimizer = ema = in_step = 0
    if engine.offload in ("parameters", "all"):
        host, weights = host + weights, 0
    # `StepBuffers` keeps the saved buffers once as they are and three times in fp64.
    buffers = net.buffer_bytes + 7 * net.saved_buffer_bytes
    return State(
        weights + kept + buffers,
        whole + own + bucket * (stage in (1, 3)),
        optimizer,
        ema,
        host,
        in_passes,
        in_step,
        unsharded,
    )
