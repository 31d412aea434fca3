"""However a job is asked to stop, all ranks save the same step."""

import os
import signal

import psutil
import pytest

from tests.checkpoint.test_resume import assert_identical, full
from tests.support.jobs import checkpoints, lines, start, train
from tests.support.toys import regression

ENDLESS = "train.length=100000", "task.pause=0.01"


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    run = tmp_path_factory.mktemp("undisturbed") / "run"
    train(full(), run, "engine.zero_stage=3", ranks=2).ok()
    return run


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_to_one_rank_stops_all(run, name):
    result = train(regression(), run, f"task.mishap={name}", "task.steps=[2]", ranks=3).ok()
    assert f"Stopped at step 3 by {name}" in result.out
    assert [path.name for path in checkpoints(run)] == ["step_00000003"]
    assert len(list(checkpoints(run)[0].glob("rank_*"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("step", "call"), [(6, 1), (7, 4)], ids=["live weights", "EMA, after the last step"])
def test_a_stop_in_evaluation_cuts_it_short_and_the_next_job_repeats_it(run, undisturbed, step, call):
    options = "engine.zero_stage=3", "task.mishap=stop in evaluation", f"task.steps=[{step}]"
    assert (
        f"Stopped at step {step}"
        in train(full(), run, *options, ranks=2, environment={"STOP_AT_CALL": str(call)}).ok().out
    )
    assert checkpoints(run)[-1].name == f"step_{step:08d}" and lines(run)[-1]["step"] < step
    train(full(), run, *options, ranks=2).ok()
    assert_identical(run, undisturbed)


def test_a_stop_file_stops_one_job(run):
    job = start(regression(), run, *ENDLESS, ranks=2)
    job.wait_until((run / "metrics.jsonl").exists)
    (run / "STOP").touch()
    assert "by the STOP file" in job.finish().ok().out
    step = lines(run)[-1]["step"]
    assert checkpoints(run)[-1].name == f"step_{step:08d}"
    train(regression(), run, f"train.length={step + 1}").ok()
    assert lines(run)[-1]["step"] == step + 1


@pytest.mark.slow
def test_each_job_with_a_time_limit_gets_at_least_one_step_further(run):
    for step in (1, 2):
        assert (
            f"step {step} by train.time_limit"
            in train(regression(), run, *ENDLESS, "train.time_limit=0.001", ranks=2).ok().out
        )
    train(regression(), run, *ENDLESS, "train.time_limit=0:00:04", timeout=30).ok()
    assert lines(run)[-1]["step"] > 3


def test_a_signal_that_reaches_the_loader_workers_too(run):
    job = start(regression(), run, *ENDLESS, "data.num_workers=2", ranks=2)
    job.wait_until((run / "metrics.jsonl").exists)
    workers = [child for rank in job.processes for child in psutil.Process(rank.pid).children()]
    assert len(workers) == 4
    for worker in workers:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            worker.send_signal(number)
    reached = len(lines(run))
    job.wait_until(lambda: (run / "metrics.jsonl").read_text().count("\n") > reached + 5)
    os.kill(job.processes[0].pid, signal.SIGTERM)
    assert job.finish().ok().err == ""
    assert checkpoints(run) and not any(worker.is_running() for worker in workers)
