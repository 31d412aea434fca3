"""Every tensor of a batch reaches the device, whatever holds it."""

import collections
import dataclasses
import types

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from ds_train.data.batches import collate, map_tensors, tensors_in

Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    name: str | None = None


HOLDERS = {
    "dataclass": (Frozen, lambda batch: batch.x),
    "user dict": (lambda x: collections.UserDict(x=x), lambda batch: batch["x"]),
    "read-only mapping": (lambda x: types.MappingProxyType({"x": x}), lambda batch: batch["x"]),
    "default dict": (lambda x: collections.defaultdict(list, x=x), lambda batch: batch["x"]),
    "object": (lambda x: types.SimpleNamespace(x=x), lambda batch: batch.x),
    "nested": (lambda x: [Pair({"deep": Frozen((x,))}, "a")], lambda batch: batch[0].x["deep"].x[0]),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_tensors_move_and_their_holder_keeps_its_type(holder):
    wrap, unwrap = HOLDERS[holder]
    batch = wrap(tensor := torch.ones(2))
    moved = map_tensors(lambda tensor: tensor.to("meta"), batch)
    assert type(moved) is type(batch) and unwrap(moved).is_meta and unwrap(batch) is tensor
    assert [found is tensor for found in tensors_in(batch)] == [True]


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu_and_a_cycle_ends():
    batch = types.SimpleNamespace(packed=pack_sequence([torch.ones(2), torch.ones(1)]))
    batch.itself = batch
    packed = map_tensors(torch.Tensor.double, batch).packed
    assert (packed.data.dtype, packed.batch_sizes.dtype) == (torch.float64, torch.int64)


def test_dataclass_samples_are_stacked_field_by_field():
    batch = collate([{"sample": Frozen(torch.full((2,), number)), "number": number} for number in range(3)])
    assert batch["sample"].x.tolist() == [[0, 0], [1, 1], [2, 2]] and batch["sample"].name is None
    assert batch["number"].tolist() == [0, 1, 2]
