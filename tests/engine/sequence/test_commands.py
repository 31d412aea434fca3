"""Test that `verify`, `check`, `plan` and the simulated cluster follow sequence parallelism."""

import json
from pathlib import Path

import deepspeed
import pytest

from ds_train.cli import main
from ds_train.commands.plan.estimate import measure_activations
from ds_train.config.load import load_config
from ds_train.config.workload import build_datasets
from ds_train.simulation.passes import try_passes
from ds_train.simulation.steps import simulate_steps
from ds_train.training.setup import set_up
from tests.engine.sequence.tasks import reverse
from tests.support.jobs import Job, write_config


def simulate(path, options):
    config = load_config(path, options, ranks=8)
    setup = set_up(config, cuda=False)
    forward_waits = try_passes(config, setup.task, setup.datasets)["main"]
    step = simulate_steps(config, set_up(config, cuda=False).task, setup.datasets["train"], 8)["main"]
    print(json.dumps([[*forward_waits, *step.waits], step.collectives]), flush=True)


def test_a_step_exchanges_without_waiting_for_the_gpu(run):
    options = ["engine.sequence_parallel=4", "engine.precision=bf16", "engine.activation_checkpointing=True"]
    result = (
        Job(simulate, str(write_config(reverse() | dict(train=dict(length=9)), run)), options).finish().ok()
    )
    waits, collectives = json.loads(result.out.splitlines()[-1])
    assert all(Path(place).is_relative_to(deepspeed.__path__[0]) for place in waits), waits
    # Two layers exchange four tensors forward, again and backward. Two joins go forward and backward.
    assert collectives["alltoall_base"] == 2 * 4 * 3 + 2 * 2


def test_plan_counts_the_activations_of_one_rank(run):
    """Four ranks each hold a quarter of what is split, so they save half as much again as two do."""
    saved = {}
    for degree in (1, 2, 4):
        options = [f"engine.sequence_parallel={degree}"]
        config = load_config(
            str(write_config(reverse(tokens=[64]), run)), options, ranks=4 if degree > 1 else 1
        )
        saved[degree] = measure_activations(config, build_datasets(config, ("train",))["train"], False).saved
    assert saved[4] < 0.4 * saved[1]
    assert saved[1] - saved[4] == pytest.approx(1.5 * (saved[1] - saved[2]), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("trait", [None, "local attention"])
def test_verify_catches_attention_that_sees_only_a_ranks_own_tokens(run, trait):
    result = Job(main, ["verify", str(write_config(reverse(trait), run)), "--steps=2"]).finish(600)
    expected = ([1], 4) if trait else ([0], 6)
    assert (result.statuses, result.out.count("the same")) == expected, result.out + result.err
    assert "ZeRO-3 with sequence_parallel=1, resumed with 2" in result.out
    assert ("mixes or counts split tokens" in result.err) == bool(trait)


@pytest.mark.slow
@pytest.mark.parametrize("trait", [None, "torch dropout"])
def test_check_tries_the_degree(run, trait):
    options = "--cfg-options", "engine.sequence_parallel=4", f"work_dir={run}"
    result = Job(main, ["check", str(write_config(reverse(trait), run)), "--gpus=8", *options]).finish(600)
    if trait:
        assert result.statuses == [2] and "draws random numbers while its tokens are split" in result.err
    else:
        assert "Batch 4 = 2 (groups of 4 ranks) x 1 (accumulation) x 2." in result.ok().out
        assert "could not be tried" not in result.out and "Warning" not in result.out + result.err
