"""The ranks on this machine."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

from ds_train.errors import UserError
from ds_train.launch.job import Job
from ds_train.signals import REQUEUE_STATUS, RESTARTED, on_stop_signals

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


class Processes:
    """It passes stop signals on to the ranks."""

    def __init__(self, job: Job) -> None:
        self.job, self.started = job, time.monotonic()
        self.running: list[subprocess.Popen[bytes]] = []
        self.signal: int | None = None
        self.restarts = 0
        on_stop_signals(self.stop)

    def stop(self, number: int) -> None:
        self.signal = number
        for process in self.running:
            process.send_signal(number)

    def run(
        self, ranks: range, variables: Mapping[str, object], verdict: Callable[[], int | None] = lambda: None
    ) -> int:
        """The first rank to fail ends the others, and gives the status. So does a failure from `verdict`."""
        shared = {"LOCAL_WORLD_SIZE": len(ranks), **variables}
        shared |= {RESTARTED: time.monotonic() - self.started} if self.restarts else {}
        try:
            for local, rank in enumerate(ranks):
                own = {
                    name: str(each) for name, each in {**shared, "RANK": rank, "LOCAL_RANK": local}.items()
                }
                # With -P, files of the current folder do not hide installed packages.
                command = [sys.executable, "-P", "-m", "ds_train.main", *self.job.arguments]
                self.running.append(subprocess.Popen(command, env=os.environ | own, stdin=subprocess.DEVNULL))
            if self.signal:  # It came before they were there to hear it.
                self.stop(self.signal)
            while (status := self._status(verdict())) is None:
                time.sleep(POLL_SECONDS)
            return status
        finally:
            for process in self.running:
                process.kill()
                process.wait()
            self.running = []

    def _status(self, verdict: int | None) -> int | None:
        codes = [process.poll() for process in self.running]
        if failed := next((code for code in codes if code and code != REQUEUE_STATUS), None):
            if failed < 0:
                log.warning("A rank was ended by %s.", signal.Signals(-failed).name)
            return failed if failed > 0 else 128 - failed
        if not codes:  # A spare node.
            return 0 if self.signal else verdict
        return codes[0] if None not in codes else None if verdict in (0, REQUEUE_STATUS) else verdict

    def try_again(self, status: int) -> bool:
        """A mistake would only happen again, and a job that was asked to stop stays stopped."""
        if self.signal or status in (0, REQUEUE_STATUS, UserError.exit_status):
            return False
        if self.restarts == self.job.restarts:
            if self.restarts:
                log.warning("The job has failed %d times, and stays down.", self.restarts + 1)
            return False
        self.restarts += 1
        log.warning(
            "The job failed with status %d. Restart %d of %d.", status, self.restarts, self.job.restarts
        )
        return True


def run_locally(job: Job, ranks: int) -> int:
    processes = Processes(job)
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks}
        if not processes.try_again(status := processes.run(range(ranks), variables)):
            return status
