"""A constructor that is recorded gives the same bits as one that runs, without holding them meanwhile."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

from ds_train.deferred.recording import defer_mapped_parameters, elements_of, make_real, recording
from ds_train.deferred.tensor import is_pending
from tests.support.brought import small_pretrained_model


def initialised(*steps):
    def build():
        net = nn.Sequential(nn.Linear(6, 8), nn.Conv2d(2, 3, 3), nn.LayerNorm(4))
        for step in steps:
            step(net[0].weight)
        return net.append(nn.Linear(3, 2))  # This one shows where the generator was left.

    return build


def tied_and_converted():
    net = nn.Sequential(nn.Embedding(5, 4, padding_idx=1), nn.Linear(4, 5))
    net[1].weight = net[0].weight
    return net.bfloat16().to(memory_format=torch.channels_last)


def copied_then_changed():
    net = nn.ModuleList([first := nn.Linear(4, 4), copy.deepcopy(first), nn.Linear(4, 4)])
    net[2].load_state_dict(first.state_dict())
    first.weight.data.mul_(2)
    net[1].bias.data = net[1].bias.data * 3 + torch.arange(4)
    return net


def seeding_itself():
    first = nn.Linear(3, 3)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        second = nn.Linear(3, 3)
    own = torch.Generator().manual_seed(1)
    drawn = [nn.Parameter(torch.randn(2, 3, generator=own) / 3) for _ in range(2)]
    return nn.ModuleList([first, second, nn.ParameterList(drawn), nn.Linear(3, 3)])


class Tagged(nn.Parameter):
    pass


def old_and_own_kinds():
    net = nn.ParameterList([nn.Parameter(torch.Tensor(3, 4).uniform_()), Tagged(torch.randn(3))])
    scratch = np.zeros(2, np.float32)
    net.append(nn.Parameter(torch.empty(3, 2)))
    for row in range(3):
        scratch[:] = row
        net[2].data[row].copy_(torch.from_numpy(scratch))
    assert type(net[1]) is Tagged
    return net


def lazy():
    net = nn.Sequential(nn.LazyLinear(3), nn.BatchNorm1d(3))
    net(torch.randn(2, 5))
    return net


def with_lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(small_pretrained_model("transformers"), LoraConfig(target_modules=["query"]))


STAYING_DEFERRED = {
    "defaults": initialised(),
    "truncated": initialised(lambda weight: nn.init.trunc_normal_(weight, std=1, a=-1, b=1)),
    "in parts": initialised(
        lambda weight: weight.data[2:4].normal_(), lambda weight: weight.data.t()[0].zero_()
    ),
    "orthogonal": initialised(nn.init.orthogonal_),
    "read": initialised(lambda weight: weight.data.div_(math.sqrt(weight.detach().std().item()))),
    "tied": tied_and_converted,
    "copied": copied_then_changed,
    "seeding": seeding_itself,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
    "transformer": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2),
    "recurrent": lambda: nn.LSTM(3, 4),
    "transformers": lambda: small_pretrained_model("transformers"),
    "diffusers": lambda: small_pretrained_model("diffusers"),
    "peft": with_lora,
}
SETTLING = {
    "numpy": initialised(lambda weight: weight.data.numpy().__setitem__(0, 7)),
    "many writes": initialised(*[lambda weight: weight.data[0].add_(0.1)] * 100),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
    "own kinds": old_and_own_kinds,
    "lazy": lazy,
}


def built_both_ways(build):
    torch.manual_seed(0)
    plain = build()
    torch.manual_seed(0)
    with recording():
        deferred = build()
    defer_mapped_parameters(deferred)
    return plain, deferred


def assert_same(plain, deferred):
    ours, theirs = (dict([*net.named_parameters(), *net.named_buffers()]) for net in (deferred, plain))
    assert list(ours) == list(theirs)
    make_real(reversed(ours.values()))  # The order must not matter.
    for name, tensor in ours.items():
        expected = theirs[name]
        assert (type(tensor), tensor.requires_grad) == (type(expected), expected.requires_grad), name
        assert tensor.dtype == expected.dtype and tensor.equal(expected), name


@pytest.mark.parametrize("name", STAYING_DEFERRED | SETTLING)
def test_a_recorded_constructor_gives_the_same_bits(name):
    plain, deferred = built_both_ways((STAYING_DEFERRED | SETTLING)[name])
    assert name in SETTLING or all(
        is_pending(weight) for weight in deferred.parameters() if weight.numel() > 1
    )
    assert_same(plain, deferred)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_from_pretrained_reads_nothing_until_it_is_asked(tmp_path, library, dtype):
    (model := small_pretrained_model(library)).bfloat16().save_pretrained(tmp_path)
    option = {"dtype" if library == "transformers" else "torch_dtype": dtype}
    plain, deferred = built_both_ways(lambda: type(model).from_pretrained(tmp_path, **option))
    assert all(map(is_pending, deferred.parameters()))
    assert_same(plain, deferred)


def bytes_read():
    return int(open("/proc/self/io").read().split()[1])  # noqa: PTH123


def test_a_shard_reads_only_its_part_of_the_file(tmp_path):
    save_file({"weight": (weight := torch.randn(1000, 1000).bfloat16())}, tmp_path / "file")
    with recording():
        (net := nn.Linear(1000, 1000, bias=False)).load_state_dict(load_file(tmp_path / "file"))
    (tmp_path / "file").unlink()
    before = bytes_read()
    assert elements_of(net.weight, range(250_000, 500_000)).equal(weight[250:500].float().flatten())
    assert 500_000 <= bytes_read() - before < 510_000 and is_pending(net.weight)


def test_a_mapped_tensor_that_was_changed_is_not_read_from_its_file(tmp_path):
    save_file({"weight": torch.ones(50, 50)}, tmp_path / "file")
    with recording():
        (state := load_file(tmp_path / "file"))["weight"][7].mul_(2)
        (net := nn.Linear(50, 50, bias=False)).load_state_dict(state)
    assert elements_of(net.weight, range(2500)).sum() == 2550


WRITES = [
    lambda a, b: a.normal_(),
    lambda a, b: a[1:].uniform_(),
    lambda a, b: a.copy_(b),
    lambda a, b: a.copy_(b.t().half()),
    lambda a, b: a[0].copy_(b[:, 1] * 2),
    lambda a, b: a.add_(b * torch.rand(3)),
    lambda a, b: a.mul_(b.abs().max().item()),
    lambda a, b: a.masked_fill_(b > 0, 1),
    lambda a, b: a.t_(),
    lambda a, b: a.add_(torch.randperm(3)),
]


@given(
    st.lists(st.tuples(st.sampled_from(WRITES), st.permutations(range(3))), max_size=12), st.integers(0, 9)
)
def test_any_sequence_of_writes_gives_the_same_elements(writes, start):
    def build():
        tensors = [torch.randn(3, 3), torch.zeros(3, 3), torch.ones(3, 3)]
        for write, (first, second, _) in writes:
            write(tensors[first], tensors[second])
        return nn.ParameterList(tensors)

    for expected, tensor in zip(*built_both_ways(build), strict=True):
        assert elements_of(tensor, range(start, 9)).equal(expected.flatten()[start:])
