"""Test that the sample order uses every sample and is the same on any number of ranks."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from ds_train.data.order import TrainingOrder, evenly_spaced, held_out_order, shuffled, stable_hash

SMALL = st.integers(1, 5)


@given(st.integers(1, 300), st.integers(0, 2**62))
def test_shuffling_is_a_permutation(size, key):
    assert sorted(shuffled(index, size, key) for index in range(size)) == list(range(size))


def test_each_order_of_a_few_samples_is_about_as_likely():
    orders = Counter(tuple(shuffled(index, 3, key) for index in range(3)) for key in range(1800))
    assert len(orders) == 6 and all(240 < count < 360 for count in orders.values())


@given(size=st.integers(1, 40), micro=SMALL, ranks=SMALL, accumulation=SMALL, step=st.integers(0, 10**9))
def test_a_step_has_the_same_micro_batches_on_any_number_of_ranks(size, micro, ranks, accumulation, step):
    order, steps = TrainingOrder(size, micro * ranks * accumulation, micro, seed=1), range(step, step + 1)
    shares = [list(order.micro_batches(steps, rank, ranks)) for rank in range(ranks)]
    alone = list(order.micro_batches(steps, 0, 1))
    assert [micro_batch for turn in zip(*shares, strict=True) for micro_batch in turn] == alone
    assert len({micro_batch.seed for micro_batch in alone}) == len(alone), "each has noise of its own"


@given(size=st.integers(8, 40), batch=st.integers(1, 9))
def test_each_epoch_has_each_sample_once_in_a_new_order(size, batch):
    micro_batches = TrainingOrder(size, batch, 1, seed=3).micro_batches(range(2 * size), 0, 1)
    samples = [micro_batch.draws[0].sample for micro_batch in micro_batches]
    assert sorted(samples[:size]) == sorted(samples[size : 2 * size]) == list(range(size))
    assert samples[:size] != samples[size : 2 * size]


@given(size=st.integers(1, 40), counts=st.lists(SMALL, min_size=1, max_size=4), per_step=SMALL)
def test_planned_micro_batches_use_every_sample_and_every_shape_alike(size, counts, per_step):
    order, steps = TrainingOrder(size, per_step, 1, 3, list(enumerate(counts))), len(counts) * size
    planned = list(order.micro_batches(range(steps), 0, 1))
    assert all(len(micro_batch.draws) == counts[micro_batch.shape] for micro_batch in planned)
    assert set(Counter(micro_batch.shape for micro_batch in planned).values()) == {size * per_step}
    draws = [draw for micro_batch in planned for draw in micro_batch.draws]
    singly = TrainingOrder(size, 1, 1, 3).micro_batches(range(len(draws)), 0, 1)
    assert draws == [micro_batch.draws[0] for micro_batch in singly], "no position is left out or taken twice"
    assert len(draws) == steps / order.steps_per_epoch * size
    last = range(steps - 1, steps)
    assert [next(order.micro_batches(last, rank, per_step)) for rank in range(per_step)] == planned[
        -per_step:
    ]
    assert order.samples_in(last) == sum(len(micro_batch.draws) for micro_batch in planned[-per_step:])


@given(size=st.integers(1, 30), limit=st.integers(1, 30), micro=SMALL, ranks=SMALL)
def test_held_out_samples_count_once_in_equal_shares(size, limit, micro, ranks):
    samples = evenly_spaced(limit, size)
    shares = [held_out_order(samples, micro, 0, rank, ranks) for rank in range(ranks)]
    counted = [
        draw.sample
        for share in shares
        for micro_batch in share
        if not micro_batch.padding
        for draw in micro_batch.draws
    ]
    assert sorted(counted) == samples and len(set(samples)) == min(size, limit)
    assert len({len(share) for share in shares}) == 1


def test_the_order_is_the_same_in_every_release():
    """A resumed run computes its place from the step alone."""
    assert stable_hash(0, "step", 1, 2) == 184749658296298036
    micro_batches = TrainingOrder(10, 4, 2, seed=0).micro_batches(range(3), 0, 1)
    assert [draw.sample for micro_batch in micro_batches for draw in micro_batch.draws] == [
        3,
        2,
        6,
        8,
        0,
        4,
        9,
        5,
        7,
        1,
        7,
        8,
    ]
