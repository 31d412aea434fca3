"""Stop signals at the edges of a process's life, where a launcher's relay may well deliver them."""

import sys

import pytest

from ds_train.stop import SIGNALS
from tests.support.jobs import checkpoints, write_config
from tests.support.shell import BIN, finish, start
from tests.support.toys import regression

# Python removes its signal handlers before it destroys the objects of its modules.
LAST_WORDS = """
import os

class LastWords:
    def __del__(self, kill=os.kill, write=os.write, process=os.getpid()):
        write(1, b"signalled\\n")
        kill(process, {number})

last_words = LastWords()
"""


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_during_the_exit_leaves_the_status(number):
    program = f"from ds_train.stop import StopListener\nStopListener(){LAST_WORDS.format(number=int(number))}"
    assert finish(start(sys.executable, "-c", f"{program}raise SystemExit(75)")) == ("signalled\n", "", 75)


@pytest.mark.slow
def test_a_job_that_is_told_again_as_it_exits_has_stopped_and_not_failed(run):
    (run.parent / "again.py").write_text(LAST_WORDS.format(number=15))
    config = write_config(regression(custom_imports=["tests.support.toys", "again"]), run)
    options = "--cfg-options", "task.mishap=SIGTERM", "task.steps=[1]"
    out, err, status = finish(
        start(BIN / "ds-train", "train", config, "--nproc", 2, "--work-dir", run, *options)
    )
    assert status == 0 and out.count("signalled") == 2 and checkpoints(run), out + err


def test_a_signal_that_reaches_a_launcher_before_its_ranks_exist_is_not_lost(run):
    program = (
        "import signal, sys\nfrom ds_train.launch.job import Job\n"
        "from ds_train.launch.processes import Processes\n"
        "processes = Processes(Job(sys.argv[1], [f'work_dir={sys.argv[2]}']))\n"
        "signal.raise_signal(signal.SIGTERM)\nsys.exit(processes.run(range(1), {}))"
    )
    out, err, status = finish(start(sys.executable, "-c", program, write_config(regression(), run), run))
    assert status == 143 and not run.exists(), out + err
