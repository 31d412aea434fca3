"""The contract with DeepSpeed's private attributes. Run it first when DeepSpeed's version changes."""

import pytest
import torch

from tests.support.jobs import Job, tensors, train, write_config
from tests.support.plain import assert_same_state, train_plainly
from tests.support.toys import regression


def check_shard_view(config_path, options):
    from ds_train.config.load import load_config
    from ds_train.distributed.ranks import Ranks
    from ds_train.engine import internals
    from ds_train.engine.hardware import prepare_process
    from ds_train.engine.network import Network
    from ds_train.training.setup import set_up

    ranks = Ranks.from_environment()
    config = load_config(config_path, options, ranks.size)
    prepare_process(config, ranks)
    plan = set_up(config, cuda=False)
    head = plan.task.nets["main"].head
    before = {
        name: parameter.detach().flatten().clone()
        for name, parameter in plan.task.nets["main"].named_parameters()
    }
    with ranks.process_group():
        network = Network(plan.nets[0], config, ranks)
        shards = network.shards
        for piece in shards.pieces:
            assert piece.of(shards.masters).equal(before[piece.name][piece.start : piece.stop])
        owned = [[piece.name, piece.start, piece.stop] for piece in shards.pieces]
        owned = owned if shards.replicated else [piece for share in ranks.gather(owned) for piece in share]
        for name in network.trained:
            elements = [
                index
                for piece_name, start, stop in owned
                if piece_name == name
                for index in range(start, stop)
            ]
            assert sorted(elements) == list(range(len(before[name])))

        for value in (2.0, 3.0):  # Twice, so that a copy from the first call could be served again.
            for piece in shards.pieces:
                piece.of(shards.masters).fill_(value)
            shards.publish()
            with torch.no_grad():
                assert network.call(lambda: head(torch.ones(13))).tolist() == [14 * value] * 3

        if config.engine.precision == "fp16":
            state = {"cur_scale": 0.5, "cur_iter": 7, "last_overflow_iter": 3, "cur_hysteresis": 1}
            internals.restore_loss_scaler(network.engine, state)
            network.engine.optimizer.loss_scaler.update_scale(overflow=True)
            assert internals.loss_scaler_state(network.engine) == state | dict(
                cur_scale=0.25, cur_iter=8, last_overflow_iter=7
            )


@pytest.mark.parametrize(
    "options",
    [
        ["engine.zero_stage=0"],
        ["engine.zero_stage=1", "engine.precision=fp16"],
        ["engine.zero_stage=2", "engine.deepspeed.zero_optimization.round_robin_gradients=true"],
        ["engine.zero_stage=2", "engine.deepspeed.zero_optimization.parameter_alignment=true"],
        ["engine.zero_stage=3", "engine.precision=fp16", "engine.offload=all"],
        ["engine.zero_stage=3", "engine.deepspeed=None"],
    ],
    ids=" ".join,
)
def test_the_pieces_tile_each_parameter_and_can_be_published(run, options):
    Job(check_shard_view, str(write_config(regression(), run)), options, ranks=3).finish().ok()


@pytest.mark.parametrize(
    ("stage", "setting"),
    [
        (2, "round_robin_gradients=true"),
        (1, "overlap_comm=true"),
        pytest.param(1, "parameter_alignment=true", marks=pytest.mark.slow),
        pytest.param(2, "parameter_alignment=true", marks=pytest.mark.slow),
        pytest.param(2, "overlap_comm=true", marks=pytest.mark.slow),
        pytest.param(2, "contiguous_gradients=false", marks=pytest.mark.slow),
        pytest.param(2, "reduce_scatter=false", marks=pytest.mark.slow),
        pytest.param(3, "overlap_comm=true", marks=pytest.mark.slow),
    ],
)
def test_common_json_settings_do_not_change_the_result(run, stage, setting):
    train(
        regression(),
        run,
        f"engine.zero_stage={stage}",
        f"engine.deepspeed.zero_optimization.{setting}",
        ranks=2,
    ).ok()
    assert_same_state(tensors(run), train_plainly(regression()).state)
