"""No family's training loss makes the host wait for the GPU."""

import json

import pytest

from ds_train.config.load import load_config
from ds_train.training.setup import set_up
from tests.models.test_compile import MODELS
from tests.support.jobs import Job, write_config
from tests.support.tiny import shrunk


def print_waits(path, options):
    from ds_train.simulation.passes import try_passes

    setup = set_up(load_config(path, options), cuda=False)
    print(json.dumps(try_passes(setup.config, setup.task, {"train": setup.datasets["train"]})), flush=True)


@pytest.mark.slow
@pytest.mark.parametrize("model", [model for model in MODELS if "diffusers" not in model])
def test_a_loss_never_waits_for_the_gpu(run, model):
    name, *options = MODELS[model]
    result = Job(print_waits, str(write_config(shrunk(name), run)), options).finish().ok()
    waits = json.loads(result.out.splitlines()[-1])
    assert waits and not any(waits.values()), waits
