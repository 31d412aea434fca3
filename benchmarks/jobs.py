"""Starts a job's ranks, and times them between the points where they report and wait.

A job that waits uses no CPU. So several can take turns, and all meet the same machine.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

FOLDER = Path(__file__).resolve().parent
MARK = "benchmark report: "


def report(**figures: Any) -> None:
    """Called in a rank."""
    print(f"\n{MARK}{json.dumps(figures)}", flush=True)
    if not sys.stdin.readline():
        raise SystemExit("The benchmark has ended.")


class Failed(Exception):
    pass


class Job:
    """With `ranks=None` the command is a launcher, which starts the ranks itself."""

    def __init__(self, command: Sequence[object], ranks: int | None, **environment: str) -> None:
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        shared = os.environ | environment
        shared["PYTHONPATH"] = os.pathsep.join(filter(None, [str(FOLDER), shared.get("PYTHONPATH")]))
        if ranks is None:
            environments = [shared]
        else:
            shared |= {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(free_port()),
                "GLOO_SOCKET_IFNAME": "lo",
            }
            shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
            environments = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
        pipes: dict[str, Any] = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.errors)
        self.resumed = time.perf_counter()
        self.processes = [
            psutil.Popen(list(map(str, command)), env=each, text=True, **pipes) for each in environments
        ]
        self.reports: list[dict[str, Any]] = []

    def lap(self) -> float:
        """The seconds to the ranks' next reports: from the start, or from letting them go on."""
        if self.reports:
            self.resumed = time.perf_counter()
            for process in self.processes:
                print(file=process.stdin, flush=True)
        self.reports = [self._next_report(process) for process in self.processes]
        return time.perf_counter() - self.resumed

    def _next_report(self, process: psutil.Popen) -> dict[str, Any]:
        for line in process.stdout:
            if line.startswith(MARK):
                return json.loads(line.removeprefix(MARK))
        self.errors.seek(0)
        raise Failed(self.errors.read().strip() or "It ended without a message.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        family = list(self.processes)
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                family += process.children(recursive=True)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(self.processes)
        self.errors.close()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def config_file(config: dict[str, Any], scratch: Path) -> Path:
    """A config with a run folder of its own."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "config.json").write_text(json.dumps(config | {"work_dir": str(folder / "run")}))
    return folder / "config.json"


def training(config: dict[str, Any], scratch: Path) -> list[object]:
    """The command of a ds-train job."""
    return [sys.executable, FOLDER.parent / "ds_train/main.py", config_file(config, scratch)]
