"""Turns planned micro-batches into batches on the device."""

import dataclasses
from collections.abc import Generator, Iterable
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, Dataset

from ds_train.data.batches import collate, map_tensors, tensors_in
from ds_train.data.order import Draw, MicroBatch, seed_host, stable_hash
from ds_train.errors import RunError, Unreadable, UserError
from ds_train.signals import die_with_parent
from ds_train.storage.workers import children_ignore_stop_signals
from ds_train.task import Batch

ATTEMPTS = 20


class Samples(Protocol):
    """A map-style data set. It may also have `collate(samples)`, `describe(index)` and `names()`.

    One that plans its micro-batches has `micro_batch_shapes(micro_batch_size)` and `read(index, shape)`.
    A held-out one whose samples must not share a micro-batch has `evaluated_alone = True`.
    """

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


def describe(dataset: Samples, index: int) -> str:
    return f"{index} ({dataset.describe(index)})" if hasattr(dataset, "describe") else str(index)


def shapes_of(dataset: Samples, micro_batch_size: int) -> list[tuple[Any, int]]:
    if hasattr(dataset, "micro_batch_shapes"):
        return list(dataset.micro_batch_shapes(micro_batch_size))
    return []


def listing(dataset: Samples, micro_batch_size: int) -> dict[str, Any]:
    """What a resumed run compares, to know that a position means the same sample."""
    found = {"samples": len(dataset), "names": list(dataset.names()) if hasattr(dataset, "names") else []}
    counts = [count for _, count in shapes_of(dataset, micro_batch_size)]
    return found | ({"micro_batches": counts} if counts else {})


def read_batch(dataset: Samples, micro_batch: MicroBatch) -> tuple[MicroBatch, Batch]:
    """The batch, and its plan with the samples that were read in the end."""
    found = [_read(dataset, draw, micro_batch.shape) for draw in micro_batch.draws]
    draws, samples, failures = zip(*found, strict=True)
    replaced = {place: failed for place, failed in enumerate(failures) if failed}
    batch = getattr(dataset, "collate", collate)(list(samples))
    return dataclasses.replace(micro_batch, draws=draws, replaced=replaced), batch


def _read(dataset: Any, draw: Draw, shape: Any) -> tuple[Draw, Any, list[str]]:
    """A substitute follows from the position alone, so it is the same on any layout."""
    failures: list[str] = []
    while len(failures) < ATTEMPTS:
        seed_host(draw.seed)
        try:
            return draw, dataset[draw.sample] if shape is None else dataset.read(draw.sample, shape), failures
        except Unreadable as error:
            failures.append(str(error))
        draw = Draw(
            stable_hash(draw.seed, "substitute") % len(dataset), stable_hash(draw.seed, "substitute's seed")
        )
    raise UserError("\n  ".join([f"{ATTEMPTS} samples in a row cannot be read:", *dict.fromkeys(failures)]))


class _Batches(Dataset):
    def __init__(self, dataset: Samples) -> None:
        self.dataset = dataset

    def __getitem__(self, micro_batch: MicroBatch) -> tuple[MicroBatch, Batch]:
        try:
            return read_batch(self.dataset, micro_batch)
        except RunError as error:  # Raised in a worker, it would come back wrapped in a traceback.
            return micro_batch, error


def _unchanged(item: Any) -> Any:
    return item


def load(
    dataset: Samples, order: Iterable[MicroBatch], *, workers: int, device: torch.device
) -> Generator[tuple[MicroBatch, Batch], None, None]:
    """Each micro-batch of `order` with its batch. On CUDA the copy runs beside the previous one's work."""
    cuda = device.type == "cuda"
    loader = DataLoader(
        _Batches(dataset),
        sampler=order,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        prefetch_factor=4 if workers else None,
        pin_memory=cuda,
        worker_init_fn=die_with_parent,
        multiprocessing_context="fork" if workers else None,
    )
    with children_ignore_stop_signals():
        batches = iter(loader)
    copies = torch.cuda.Stream(device) if cuda else None
    for micro_batch, batch in batches:
        if isinstance(batch, RunError):
            raise batch
        yield micro_batch, batch if copies is None else _upload(batch, copies)


def _upload(batch: Batch, copies: torch.cuda.Stream) -> Batch:
    with torch.cuda.stream(copies):
        batch = map_tensors(lambda tensor: tensor.to(copies.device, non_blocking=True), batch)
    compute = torch.cuda.current_stream(copies.device)
    compute.wait_stream(copies)
    for tensor in tensors_in(batch):
        tensor.record_stream(compute)
    return batch
