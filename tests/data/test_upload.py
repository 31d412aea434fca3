"""Batches are copied to a GPU one ahead of their use."""

from contextlib import contextmanager

import torch

from ds_train.data.loader import load_batches
from ds_train.data.order import Draw, MicroBatch


def test_the_next_copy_is_under_way_while_a_batch_is_used_and_is_not_waited_for(monkeypatch):
    events = []

    class Stream:
        def __init__(self, device): ...

        def wait_stream(self, other):
            events.append("wait")

    @contextmanager
    def on_stream(stream):
        yield
        events.append("copy")

    for name, value in dict(Stream=Stream, current_stream=Stream, stream=on_stream).items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    order = [MicroBatch((Draw(sample, seed=0),), seed=0) for sample in range(3)]
    dataset = [torch.zeros(size) for size in (1, 2, 3)]
    for _, batch in load_batches(dataset, order, workers=0, device=torch.device("meta")):
        assert batch.is_meta
        events.append(batch.numel())
    assert events == ["copy", "wait", "copy", 1, "wait", "copy", 2, "wait", 3]
