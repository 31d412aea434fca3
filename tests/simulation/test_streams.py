"""ZeRO-3's stream for gathers waits for the optimizer's writes to the shards."""

from ds_train.config.load import load_config
from ds_train.simulation.steps import simulate_steps
from ds_train.training.setup import set_up
from tests.support.jobs import Job, write_config
from tests.support.toys import regression


def check_order(path):
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

    from ds_train.engine.network import Network

    events, step = [], Network.step
    fetch = PartitionedParameterCoordinator.fetch_sub_module

    def stepping(network):
        hooks = network.engine.optimizer.parameter_offload
        hooks._DeepSpeedZeRoOffload__allgather_stream.wait_stream = lambda _: events.append("wait")
        events.append("write")
        return step(network)

    def fetching(*arguments, **keywords):
        events.append("gather")
        return fetch(*arguments, **keywords)

    Network.step, PartitionedParameterCoordinator.fetch_sub_module = stepping, fetching
    setup = set_up(load_config(path, ["engine.zero_stage=3"]), cuda=False)
    simulate_steps(setup.config, setup.task, setup.datasets["train"], 2)
    after_writes = [events[place + 1] for place, event in enumerate(events[:-1]) if event == "write"]
    assert after_writes == ["wait"] * 3


def test_no_gather_follows_a_step_without_waiting_for_it(run):
    Job(check_order, str(write_config(regression(), run))).finish().ok()
