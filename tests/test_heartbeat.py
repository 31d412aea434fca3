"""A loader worker's heartbeat reaches its rank."""

from torch.utils.data import DataLoader

from ds_train.distributed.ranks import Ranks
from ds_train.heartbeat import heartbeat, heartbeat_count
from tests.support.jobs import Job


def beat_in_a_worker():
    with Ranks.from_environment().process_group():
        before = heartbeat_count()
        loader = DataLoader(
            range(50), num_workers=1, collate_fn=lambda _: heartbeat(), multiprocessing_context="fork"
        )
        assert len(list(loader)) == 50 and heartbeat_count() >= before + 50


def test_a_workers_heartbeat_counts():
    Job(beat_in_a_worker).finish().ok()
