"""`engine.sync_batch_norm`."""

import pytest
import torch
from torch import nn

from ds_train.config.load import load_config
from ds_train.engine.batch_norm import synchronise_batch_norm
from ds_train.training.setup import set_up
from tests.support.jobs import ON_GPU, tensors, train, write_config
from tests.support.plain import assert_same_state, train_plainly
from tests.support.toys import regression

SYNCED = "engine.sync_batch_norm=True"


def test_the_converted_network_has_the_same_tensors_and_the_optimizer_trains_them(run):
    path = str(write_config(regression(), run))
    plain, synced = (set_up(load_config(path, options), cuda=True).nets[0] for options in ([], [SYNCED]))
    assert type(plain.module.first.norm) is nn.BatchNorm1d
    assert type(synced.module.first.norm) is type(synced.module.second.norm) is nn.SyncBatchNorm
    torch.testing.assert_close(synced.module.state_dict(), plain.module.state_dict(), rtol=0, atol=0)
    trained = {parameter for group in synced.optimizer.param_groups for parameter in group["params"]}
    assert trained == {parameter for parameter in synced.module.parameters() if parameter.requires_grad}


def test_a_shared_layer_stays_shared_and_a_subclass_stays_itself(caplog):
    class Activated(nn.BatchNorm2d):
        pass

    net = nn.Sequential(shared := nn.BatchNorm3d(2), shared, Activated(2))
    synchronise_batch_norm([net], cuda=True)
    assert net[0] is net[1] and type(net[0]) is nn.SyncBatchNorm and type(net[2]) is Activated
    assert "leaves 2 (Activated)" in caplog.text


@pytest.mark.skipif(ON_GPU, reason="it has an effect on a GPU")
def test_on_a_cpu_it_warns_and_trains_as_before(run):
    assert "has no effect here" in train(regression(), run, SYNCED, ranks=2).ok().out
    assert_same_state(tensors(run), train_plainly(regression()).state)


@pytest.mark.gpu
def test_two_ranks_normalise_like_one_micro_batch_of_twice_the_size(run):
    config, options = regression(), ("task.model.dropout=0", "data.batch_size=8")
    train(config, run, SYNCED, *options, ranks=2).ok()
    assert_same_state(tensors(run), train_plainly(config, *options, "data.micro_batch_size=8").state, 1e-5)
