"""Test the functions of `ds_train.sequence`, and which degrees a config accepts."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ds_train import sequence
from ds_train.config.load import load_config
from ds_train.distributed.ranks import Group, Ranks
from ds_train.engine.sequence.exchange import Exchange
from ds_train.engine.sequence.stand_in import StandInExchange
from ds_train.errors import UserError
from ds_train.training.setup import set_up
from tests.engine.sequence.tasks import Reverse, reverse
from tests.support.jobs import Job, write_config
from tests.support.toys import regression


@given(tokens=st.integers(0, 70), degree=st.integers(2, 9), dim=st.sampled_from([1, -2]))
def test_the_ranks_get_the_pieces_of_tensor_split(tokens, degree, dim):
    x = torch.randn(2, tokens, 3)
    for rank, expected in enumerate(x.tensor_split(degree, dim), start=degree):  # This is the second group.
        with Exchange(Group(Ranks(rank, 2 * degree), degree), None).installed():
            piece = sequence.split(x, dim)
        assert torch.equal(piece, expected) and piece.untyped_storage().nbytes() == expected.nbytes


def test_outside_a_job_nothing_is_split():
    x = torch.randn(2, 4, 100, 8)
    assert sequence.split(x, 2) is x and sequence.join(x, 2) is x
    expected = F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.3)
    assert torch.equal(sequence.attention(x, x, x, is_causal=True, scale=0.3), expected)
    dropped = sequence.dropout(x, 0.25, dim=2)
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(dropped, x * (dropped != 0) / 0.75)


def attend_on_ranks():
    ranks = Ranks.from_environment()
    with ranks.process_group(60):
        exchange = Exchange.connect(Group(ranks, 2))
        torch.manual_seed(0)
        masks = [None, torch.rand(5, 3) < 0.8, torch.randn(2, 1, 1, 3), torch.randn(2, 6, 5, 3)]
        for mask, key_heads in zip(masks, (1, 2, 3, 6), strict=True):
            inputs = torch.randn(2, 6, 5, 4), torch.randn(2, key_heads, 3, 4), torch.randn(2, key_heads, 3, 7)
            with exchange.installed():
                output = sequence.attention(*(sequence.split(x, 2) for x in inputs), mask, enable_gqa=True)
                output = sequence.join(output, 2)
            torch.testing.assert_close(output, F.scaled_dot_product_attention(*inputs, mask, enable_gqa=True))
        with exchange.installed():
            for dtype in (torch.bool, torch.int64, torch.bfloat16, torch.float16):
                x = torch.randint(3, (3, 2)).to(dtype)
                assert torch.equal(sequence.join(sequence.split(x, 0), 0), x)
            with pytest.raises(UserError, match="check `dim`"):
                sequence.join(sequence.split(x, 0), 1)


def test_attention_of_other_keys_with_any_mask_and_key_heads_is_torchs():
    Job(attend_on_ranks, ranks=2).finish().ok()


def attend(x, **options):
    return sequence.attention(x, x, x, **options)


def concatenated(x):
    return torch.cat([sequence.split(x, 2), sequence.split(x[:, :, :3], 2)], dim=2)


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda x: attend(sequence.split(x[:, :3], 2)), "does not divide the 3 heads"),
        (lambda x: attend(sequence.split(x, 2), dropout_p=0.1), "Set the model's attention dropout to 0"),
        (lambda x: attend(sequence.split(x, 2), attn_mask=torch.ones(4, 7)), "Do not split the mask"),
        (lambda x: attend(concatenated(x), is_causal=True), "depends on the order of its 10 tokens"),
        (lambda x: sequence.join(concatenated(x), 2), "depends on the order of its 10 tokens"),
    ],
)
def test_a_call_that_cannot_be_exact_is_refused(work, words):
    with StandInExchange.of_degree(2).installed(), pytest.raises(UserError, match=words):
        work(torch.randn(1, 4, 7, 2))


@pytest.mark.parametrize(
    ("trait", "words"),
    [("no join", "does not join them again"), ("penalty", "gradient through split tokens")],
)
def test_a_loss_that_would_differ_between_the_ranks_is_refused(trait, words):
    exchange, batch = StandInExchange.of_degree(2), {"x": torch.randn(2, 7, 6)}
    with exchange.installed(), pytest.raises(UserError, match=words):
        exchange.forward(lambda: Reverse(trait).loss("main", batch, 0))


def test_parallelise_refuses_wrong_names_and_a_module_that_attends_in_another_way():
    model = nn.ModuleDict({"blocks": nn.Sequential(nn.Linear(2, 2))})
    with pytest.raises(UserError, match=r"no submodule 'block\.0'\. Did you mean 'blocks\.0'"):
        sequence.parallelise(model, self_attention=[], join_outputs={"block.0": 1})
    with pytest.raises(UserError, match=r"blocks\.0 has no argument 'inputs'\. Did you mean 'input'"):
        sequence.parallelise(model, self_attention=[], split_inputs={"blocks.*": {"inputs": 1}})
    sequence.parallelise(model, self_attention=["blocks.*"])
    twin = copy.deepcopy(model).requires_grad_(False)
    for parameter in twin.parameters():
        parameter.zero_()
    assert not twin.blocks(torch.ones(2)).any()  # A copy runs on its own weights.
    with StandInExchange.of_degree(2).installed(), pytest.raises(UserError, match=r"blocks\.0 is listed"):
        model.blocks(torch.ones(2))


@pytest.mark.parametrize(
    ("config", "ranks", "degree", "words"),
    [
        (reverse(), 6, 4, "ranks, which is 6.\nUse 4 or 8 ranks, or set engine.sequence_parallel=3 or 6."),
        (reverse(), 8, 2, "Use 2 or 4 ranks, or set data.batch_size=8, or engine.sequence_parallel=4 or 8."),
        (reverse(), 8, 8, "does not divide the 12 attention heads of Reverse. Use 1, 2, 3, 4, 6 or 12."),
        (regression(), 2, 2, "Regression does not split its tokens. Use 1"),
    ],
    ids=["ranks", "batch", "heads", "no opt-in"],
)
def test_a_degree_that_cannot_work_is_refused_with_those_that_can(run, config, ranks, degree, words):
    load = functools.partial(
        load_config, str(write_config(config, run)), [f"engine.sequence_parallel={degree}"]
    )
    with pytest.raises(UserError) as refusal:
        set_up(load(ranks), cuda=False)
    assert words in str(refusal.value)
