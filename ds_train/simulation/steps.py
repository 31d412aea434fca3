"""Takes training steps in the real loop and engine, as rank 0 of a cluster of simulated GPUs."""

import dataclasses
import tempfile
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ds_train.config.schema import Config, Logging
from ds_train.data.loader import Samples
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.stop import Stop
from ds_train.engine.hardware import prepare_process
from ds_train.signals import StopListener
from ds_train.task import Task
from ds_train.training.setup import finish_setup

STEPS_UNTIL_ORDINARY = 4
"""A network's fourth step is its first ordinary one. Before it, ZeRO-3 learns the order of the modules, and
the trainer audits the weights."""


@dataclass(frozen=True)
class StepCounts:
    """What one step asks of a GPU, beside its arithmetic."""

    waits: Counter[str]
    """How often the host waits for the GPU, by the file and line that makes it wait."""
    collectives: Counter[str]


def simulate_steps(
    config: Config, task: Task, dataset: Samples, ranks: int, steps_per_net: int = STEPS_UNTIL_ORDINARY
) -> dict[str, StepCounts]:
    """Take some steps from the end of the run, and return the counts of each network's last one.

    A step has one micro-batch on each rank. Late steps are taken because a loss may gain terms during a run,
    as a GAN's does. An error of the task or the engine propagates. This moves the task to the simulated GPU,
    so it cannot be used again.
    """
    prepare_process(dataclasses.replace(config, engine=type(config.engine)()), Ranks())

    from ds_train.simulation.cluster import simulated_cluster  # These import DeepSpeed, so they come later.
    from ds_train.training.loop import Loop

    counts = {}
    with tempfile.TemporaryDirectory() as folder, simulated_cluster(ranks) as (rank, gpu):
        setup = finish_setup(
            _training_only(config, ranks, Path(folder)), task, {}, {"train": dataset}, cuda=False
        )
        loop = Loop(setup, None, rank, Stop(StopListener(), rank, Path(folder, "STOP")))
        count = steps_per_net * len(task.nets)
        loop.step = max(0, loop.length - 1 - count)  # The very last step is audited and logged.
        loop.end = loop.step + count
        with closing(loop.batches()) as steps:
            for micro_batches in steps:
                loop.update(name := task.active_net(loop.step), micro_batches)
                counts[name] = StepCounts(gpu.waits, gpu.collectives)
                gpu.waits, gpu.collectives = Counter(), Counter()
    return counts


def _training_only(config: Config, ranks: int, folder: Path) -> Config:
    """Return the config without what is no part of a step, and without what a simulation cannot do."""
    batch_size = ranks // config.engine.sequence_parallel * config.data.micro_batch_size
    return dataclasses.replace(
        config,
        data=dataclasses.replace(config.data, num_workers=0, batch_size=batch_size),
        engine=dataclasses.replace(config.engine, compile=False, sync_batch_norm=False),
        evaluation=dataclasses.replace(config.evaluation, best=None),
        train=dataclasses.replace(config.train, stop_at=None, time_limit=None),
        logging=Logging(count_flops=False),
        work_dir=folder,
    )
