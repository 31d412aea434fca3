"""Run commands in their own processes, as users do."""

import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.jobs import ROOT

BIN, SCRIPTS = Path(sys.executable).parent, ROOT / "scripts"


def start(*command, **settings):
    return subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **settings
    )


def finish(process, timeout=200):
    try:
        return (*process.communicate(timeout=timeout), process.returncode)
    except subprocess.TimeoutExpired:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            member.kill()
        raise


def wait_for(condition, process=None, timeout=150):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
