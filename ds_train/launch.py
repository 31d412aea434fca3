"""Starts the ranks of a job on this machine."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

from ds_train.stop import SIGNALS


def launch(arguments: Sequence[str], ranks: int) -> int:
    """Run main.py in `ranks` processes. The first to fail ends the others, and gives the exit status."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    running = {}
    for rank in range(ranks):
        variables = {name: str(value) for name, value in (job | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        # With -P, files of the current folder do not hide installed packages.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ds_train.main", *arguments], env=os.environ | variables
        )
        running[process.pid] = process

    def forward(number: int, _: object = None) -> None:
        for process in list(running.values()):
            os.kill(process.pid, number)

    for number in SIGNALS:
        signal.signal(number, forward)
    status = 0
    while running:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        if ended and (code := running.pop(ended.si_pid).wait()) and not status:
            status = code if code > 0 else 128 - code
            forward(signal.SIGKILL)
    return status
