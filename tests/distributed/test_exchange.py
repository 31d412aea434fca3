"""The hosts' exchange gives every rank every value, and leaves nothing behind in the store."""

import random
import time

from ds_train.distributed import failure
from ds_train.distributed.ranks import MAX_MESSAGE_BYTES, Ranks
from tests.support.jobs import Job


def value_of(rank, number):
    length = random.Random(number * 10 + rank).choice([0, 1, 50, 50, 50, MAX_MESSAGE_BYTES])
    return {"rank": rank, "text": "#\n é\u2028"[number % 5] * length}


def exchange_values():
    ranks = Ranks.from_environment()
    with ranks.process_group(60):
        keys = failure.job_store().num_keys()
        for number in range(100):
            time.sleep(random.Random(number + 1000 * ranks.rank).random() / 500)
            expected = [value_of(rank, number) for rank in range(ranks.size)]
            assert ranks.gather(value_of(ranks.rank, number)) == expected
        assert failure.job_store().num_keys() < keys + 20


def test_short_and_long_values_arrive_in_rank_order():
    Job(exchange_values, ranks=3).finish().ok()
