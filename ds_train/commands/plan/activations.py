"""What a micro-batch's forward and backward pass hold in memory."""

import dataclasses
import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ds_train.commands.plan.meta_tensor_mode import MetaTensorMode, autocast_as_on_cuda
from ds_train.config.lengths import Clock
from ds_train.config.schema import HALF_WEIGHTS, Config
from ds_train.data.batches import tensors_in
from ds_train.data.loader import Samples, read_batch
from ds_train.data.order import TrainingOrder
from ds_train.engine import precision
from ds_train.engine.blocks import prepare_blocks
from ds_train.engine.nested_backward import without_reentrant_checkpoints
from ds_train.task import Batch, Task
from ds_train.training.setup import training_order

STEPS_SEARCHED = 1000
BATCHES_READ = 4


@dataclass(frozen=True)
class Activations:
    saved: int
    """At the end of the forward pass."""
    peak: int
    """With the batch, and with what either pass needs only for a moment."""


def trace(
    config: Config, task: Task, dataset: Samples, mode: MetaTensorMode, *, checkpointing: bool
) -> Activations:
    """The largest, over the networks. It uses the task up."""
    order = training_order(config, dataset)
    engine = dataclasses.replace(config.engine, activation_checkpointing=checkpointing, compile=False)
    for net in task.nets.values():
        if engine.precision in HALF_WEIGHTS:
            precision.widen_norms(net)
            _halve(net, torch.float16 if engine.precision == "fp16" else torch.bfloat16)
        prepare_blocks(net.train(), engine)
    for helper in task.helpers.values():
        prepare_blocks(helper.requires_grad_(False).eval(), engine)
    trained = {
        name: [each for each in net.parameters() if each.requires_grad] for name, net in task.nets.items()
    }
    for parameter in (each for parameters in trained.values() for each in parameters):
        parameter.register_post_accumulate_grad_hook(_drop_gradient)

    found, batch = [], _largest_batch(dataset, order)
    steps = latest_steps(task, Clock(order.steps_per_epoch).steps(config.train.length))
    for active, step in steps.items():
        for name, parameters in trained.items():
            for parameter in parameters:
                parameter.requires_grad_(name == active)
        found.append(_one_pass(config, task, active, batch, step, mode))
    return Activations(max(each.saved for each in found), max(each.peak for each in found))


def latest_steps(task: Task, length: int) -> dict[str, int]:
    """For each network. A loss may gain terms in the course of a run, as a GAN's does."""
    steps = *range(min(max(length, 1), STEPS_SEARCHED)), *range(max(0, length - STEPS_SEARCHED), length)
    return {task.active_net(step): step for step in steps}


def _largest_batch(dataset: Samples, order: TrainingOrder) -> Batch:
    """Of the run's first ones, which have every shape that the data set plans."""
    count = max(len(order.shapes), BATCHES_READ)
    micro_batches = itertools.islice(order.micro_batches(range(count), rank=0, ranks=1), count)
    return max((read_batch(dataset, each)[1] for each in micro_batches), key=_bytes_of)


def _bytes_of(batch: Batch) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(batch))


def _one_pass(
    config: Config, task: Task, net: str, batch: Batch, step: int, mode: MetaTensorMode
) -> Activations:
    start = mode.peak = mode.bytes
    with mode, autocast_as_on_cuda(), without_reentrant_checkpoints():
        with precision.autocast(config.engine.precision, torch.device("cpu")):
            loss = task.loss(net, batch, step).value
        saved = mode.bytes - start
        if isinstance(loss, Tensor) and loss.requires_grad:
            loss.backward()
    return Activations(
        saved, mode.peak - start + 2 * _bytes_of(batch)
    )  # The next batch is on its way already.


def _drop_gradient(parameter: Tensor) -> None:
    """It belongs to the model's state."""
    parameter.grad = None


def _halve(net: nn.Module, dtype: torch.dtype) -> None:
    halved = {each: nn.Parameter(each.detach().to(dtype), each.requires_grad) for each in net.parameters()}
    for module in net.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, halved[parameter])
