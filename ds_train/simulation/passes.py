"""Runs a task's loss, evaluation and preview on fake CUDA tensors, under CUDA's own autocast rules."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch

from ds_train.config.lengths import Clock
from ds_train.config.schema import HALF_WEIGHTS, Config
from ds_train.config.workload import latest_steps
from ds_train.data.batches import map_tensors
from ds_train.data.loader import Samples, read_batch
from ds_train.data.order import MicroBatch, held_out_order
from ds_train.engine import precision
from ds_train.engine.blocks import prepare_blocks
from ds_train.engine.losses import unpack_loss
from ds_train.engine.sequence.stand_in import StandInExchange
from ds_train.simulation.device import SimulatedGpu
from ds_train.task import Batch, Task
from ds_train.training.setup import training_order


def try_passes(config: Config, task: Task, datasets: dict[str, Samples]) -> dict[str, Counter[str]]:
    """Run each kind of forward pass, and return where it makes the host wait for the GPU.

    The keys are the names of the networks, for their losses, and "evaluate" and "preview". An error of the
    task propagates. This moves the task to the simulated GPU, so it cannot be used again.
    """
    gpu, waits = SimulatedGpu("cuda"), dict[str, Counter[str]]()
    order = training_order(config, datasets["train"])
    exchange = StandInExchange.of_degree(config.engine.sequence_parallel)

    def on_gpu(dataset: Samples, micro_batch: MicroBatch) -> Batch:
        return map_tensors(lambda tensor: tensor.to(gpu.device), read_batch(dataset, micro_batch)[1])

    def run(kind: str, work: Callable[[], object]) -> None:
        gpu.waits = waits[kind] = Counter()
        with precision.autocast(config.engine.precision, gpu.device), exchange.installed():
            exchange.forward(work)
        gpu.waits = Counter()

    with gpu.installed():
        _move_as_the_engine_does(config, task, gpu.device)
        trained = {name: [p for p in net.parameters() if p.requires_grad] for name, net in task.nets.items()}
        batch = on_gpu(datasets["train"], next(iter(order.micro_batches(range(1), rank=0, ranks=1))))
        for net, step in latest_steps(task, Clock(order.steps_per_epoch).steps(config.train.length)).items():
            for name, parameters in trained.items():
                for parameter in parameters:
                    parameter.requires_grad_(name == net)
            run(net, lambda: unpack_loss(task.loss(net, batch, step), gpu.device))  # noqa: B023 (called at once)
        for dataset in [dataset for split, dataset in datasets.items() if split != "train"][:1]:
            batch = on_gpu(dataset, held_out_order([0], 1, config.seed, rank=0, ranks=1)[0])
            for module in task.nets.values():
                module.eval()
            with torch.no_grad():
                run("evaluate", partial(task.evaluate, batch))
                run("preview", partial(task.preview, batch))
    return waits


def _move_as_the_engine_does(config: Config, task: Task, device: torch.device) -> None:
    for net in task.nets.values():
        net.to(device).train()
        if config.engine.precision in HALF_WEIGHTS:
            precision.run_norms_in_fp32(net)
            for parameter in filter(torch.is_floating_point, net.parameters()):
                parameter.data = parameter.data.to(precision.COMPUTE_DTYPES[config.engine.precision])
        prepare_blocks(net, config.engine)
    for helper in task.helpers.values():
        prepare_blocks(helper.to(device).requires_grad_(False).eval(), config.engine)
