"""A training job, from its config to its last checkpoint."""

import dataclasses
import errno
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ds_train.checkpoint.folder import RunFolder
from ds_train.checkpoint.sources import checkpoint_candidates
from ds_train.checkpoint.warm_start import start_weights
from ds_train.config.component import to_json
from ds_train.config.load import blame, load_config
from ds_train.data.writing import locked
from ds_train.engine.agreement import check_same_config, check_same_data, check_shared
from ds_train.engine.hardware import prepare_process
from ds_train.engine.plan import Plan, make_plan
from ds_train.engine.ranks import Ranks
from ds_train.engine.resuming import find_resumption
from ds_train.engine.rewinding import check_is_ours, first_unreported, rewind, still_chosen
from ds_train.engine.stopping import Stop
from ds_train.errors import RunError
from ds_train.monitor.dashboards.feeding import feeding
from ds_train.monitor.logs import log_to_file
from ds_train.monitor.reporter import describe_parameters
from ds_train.stop import RESTARTED, StopListener

log = logging.getLogger(__name__)

OUT_OF_TIME = ("SIGUSR1", "train.time_limit")
LOCK_SECONDS = 180
"""A restart waits so long for the lock of a dead node, which NFS keeps until its lease ends."""


def train(
    name: str,
    options: Sequence[str],
    run_id: int | None,
    resume: Path | None,
    ranks: Ranks,
    listener: StopListener,
) -> bool:
    """Returns whether the job ran out of time, so that another should follow."""
    config = load_config(name, options, ranks.size)
    if run_id is not None:
        config = dataclasses.replace(config, work_dir=config.work_dir / f"id{run_id}")
    folder = RunFolder(config.work_dir)
    check_is_ours(folder)
    resume = still_chosen(folder, resume)
    with blame(name):
        prepare_process(config, ranks)
        plan = make_plan(config, cuda=ranks.device.type == "cuda")
        if not (checkpoint_candidates(resume) if resume else folder.checkpoints.newest_first()):
            start_weights(plan.task, config.init_from)

    from ds_train.engine.loop import Loop  # It imports DeepSpeed, which `prepare_process` must precede.

    with ExitStack() as held, ranks.joined(config.train.hang_timeout), _disk_errors_explained():
        if ranks.is_first:
            held.enter_context(locked(folder.root, "--work-dir", LOCK_SECONDS * (RESTARTED in os.environ)))
            held.enter_context(log_to_file(folder.log))
        check_shared(folder, ranks)
        check_same_data(plan, ranks)
        check_same_config(plan, ranks)
        log.info(_describe(plan, ranks))
        resumption = find_resumption(plan, folder, resume, ranks)
        if ranks.is_first:
            progress = resumption.checkpoint.manifest.progress if resumption else None
            rewind(folder, progress, to_json(config), resume)
            held.enter_context(feeding(config.logging.dashboards, folder.root, first_unreported(progress)))
        stop = Stop(listener, ranks, folder.stop_file)
        loop = Loop(plan, resumption, ranks, stop)
        began = loop.step, loop.reported
        loop.run()
        stop.acknowledge()
        if loop.step >= loop.length and loop.reported:
            log.info("The run is complete at step %d.", loop.step)
            return False
        if stop.reason:
            log.info("Stopped at step %d by %s. The same command goes on from here.", loop.step, stop.reason)
        else:
            log.info("Stopped at step %d by train.stop_at. Raise or remove it to go on.", loop.step)
        # A job that was too short to get anywhere would be requeued for ever. One that restarted was not.
        return stop.reason in OUT_OF_TIME and ((loop.step, loop.reported) != began or listener.spent > 0)


@contextmanager
def _disk_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            raise
        raise RunError(
            f"The run cannot write {error.filename or 'to its folder'}: {error.strerror}. Its checkpoints "
            "are whole. Free some space, and run the same command to go on from the newest."
        ) from None


def _describe(plan: Plan, ranks: Ranks) -> str:
    config, data = plan.config, plan.config.data
    sizes = ", ".join(f"{len(dataset):,} {split}" for split, dataset in plan.datasets.items())
    return (
        f"Run folder: {config.work_dir}\n"
        f"{ranks.size} x {ranks.device.type}, ZeRO-{config.engine.zero_stage}, {config.engine.precision}, "
        f"{plan.clock.steps(config.train.length):,} steps. Batch {data.batch_size} = {ranks.size} (ranks) x "
        f"{data.accumulation(ranks.size)} (accumulation) x {data.micro_batch_size}. Samples: {sizes}.\n"
        f"{describe_parameters(plan.task.nets)}"
    )
