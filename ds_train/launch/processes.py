"""Starts, watches and restarts the rank processes on this machine."""

import itertools
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from ds_train.distributed import slurm
from ds_train.errors import UserError
from ds_train.launch.addresses import loopback_job
from ds_train.launch.job import Job
from ds_train.signals import REQUEUE_STATUS, RESTARTED, on_stop_signals

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


class LocalRanks:
    """This machine's rank processes. Stop signals that the launcher gets are passed on to them."""

    def __init__(self, job: Job) -> None:
        self.job, self.started = job, time.monotonic()
        self.running: list[subprocess.Popen[bytes]] = []
        self.signal: int | None = None
        """The stop signal that the launcher has received, if any."""
        self.restarts = 0
        on_stop_signals(self.stop)

    def stop(self, number: int) -> None:
        """Send this signal to the ranks, which then save and exit."""
        self.signal = number
        for process in self.running:
            process.send_signal(number)

    def with_restarts(self, attempt: Callable[[], int]) -> int:
        """Repeat `attempt` after each crash, up to the job's limit, and return its last exit status.

        A user's mistake would only happen again, and a job that was asked to stop stays stopped.
        """
        while (status := attempt()) not in (0, REQUEUE_STATUS, UserError.exit_status) and not self.signal:
            if self.restarts == self.job.restarts:
                if self.restarts:
                    log.warning("The job has failed %d times, and stays down.", self.restarts + 1)
                break
            self.restarts += 1
            log.warning(
                "The job failed with status %d. Restart %d of %d.", status, self.restarts, self.job.restarts
            )
        return status

    def run(self, ranks: range, variables: dict[str, str], elsewhere: Iterator[int | None]) -> int:
        """Run these ranks, and return their exit status. The first one to fail ends the others.

        `elsewhere` yields None while the job runs on the other nodes, and else its exit status there.
        """
        job, variables = self.job, os.environ | variables | {"LOCAL_WORLD_SIZE": str(len(ranks))}
        if self.restarts:
            variables[RESTARTED] = str(time.monotonic() - self.started)
        options = [f"--cfg-options={option}" for option in job.options]
        # With -P, files of the current folder do not hide installed packages.
        command = [sys.executable, "-P", "-m", "ds_train.main", job.config, *options, *job.flags]
        try:
            for local_rank, rank in enumerate(ranks):
                environment = variables | {"RANK": str(rank), "LOCAL_RANK": str(local_rank)}
                self.running.append(subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL))
            if self.signal:  # It came before the ranks had started.
                self.stop(self.signal)
            while (status := self._exit_status(next(elsewhere))) is None:
                time.sleep(POLL_SECONDS)
            return status
        finally:
            for process in self.running:
                process.kill()
                process.wait()
            self.running = []

    def _exit_status(self, elsewhere: int | None) -> int | None:
        """Return the status with which this attempt has ended, or None while it runs."""
        codes = [process.poll() for process in self.running]
        if failed := next((code for code in codes if code and code != REQUEUE_STATUS), None):
            if failed < 0:
                log.warning("A rank was ended by %s.", signal.Signals(-failed).name)
            return failed if failed > 0 else 128 - failed  # As in a shell, signal n gives 128 + n.
        if not codes:  # This node is a spare, since the batch divides over no more ranks.
            return 0 if self.signal else elsewhere
        if None not in codes:
            return codes[0]
        return None if elsewhere in (0, REQUEUE_STATUS) else elsewhere


def run_as_srun_task(job: Job, count: int) -> int:
    """Run `count` ranks of a job in which srun has started one such launcher on each node."""
    variables = slurm.task_variables()
    first, size = int(variables["RANK"]) * count, len(slurm.tasks_per_node()) * count
    variables["WORLD_SIZE"] = str(size)
    return LocalRanks(job).run(range(first, first + count), variables, itertools.repeat(None))


def run_locally(job: Job, count: int) -> int:
    """Run a job of `count` ranks on this machine alone, and return its exit status."""
    ranks = LocalRanks(job)
    return ranks.with_restarts(lambda: ranks.run(range(count), loopback_job(count), itertools.repeat(None)))
