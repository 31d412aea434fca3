"""Makes sure that the ranks which share a micro-batch under sequence parallelism have the same one.

Each of them reads it by itself. If a file is unreadable on only one, they all take that rank's substitute.
"""

import dataclasses
from collections.abc import Generator, Iterable
from contextlib import closing

import torch
from torch import Tensor

from ds_train.data.batches import tensors_in
from ds_train.data.loader import MAX_ATTEMPTS, Samples, describe, load_batches
from ds_train.data.order import Draw, MicroBatch
from ds_train.distributed.ranks import Group
from ds_train.errors import UserError, first_few
from ds_train.task import Batch

VALUES_COMPARED = 61
"""About this many elements of each tensor are compared, in the first micro-batch."""
TOLERANCE = 0.02
"""Values may differ by this share of the largest, since other CPUs may round a resized picture otherwise."""


def load_shared_batches(
    dataset: Samples, order: Iterable[MicroBatch], group: Group, *, workers: int
) -> Generator[tuple[MicroBatch, Batch], None, None]:
    """Yield what `load_batches` does, but the same on all ranks of the group. They must all call this."""
    with closing(load_batches(dataset, order, workers=workers, device=group.ranks.device)) as batches:
        for number, (micro_batch, batch) in enumerate(batches):
            if group.size > 1:
                micro_batch, batch = _with_same_substitutes(dataset, micro_batch, batch, group)
                if number == 0:  # This waits for the GPU, so ordinary steps do without it.
                    _check_same_values(dataset, micro_batch, batch, group)
            yield micro_batch, batch


def _with_same_substitutes(
    dataset: Samples, micro_batch: MicroBatch, batch: Batch, group: Group
) -> tuple[MicroBatch, Batch]:
    """Return the micro-batch with a substitute for each sample that any rank of the group cannot read.

    All ranks try the same substitutes in the same order, so they follow the one that has had most failures.
    """
    for _ in range(MAX_ATTEMPTS):
        own = [[draw, micro_batch.replaced.get(slot, [])] for slot, draw in enumerate(micro_batch.draws)]
        slots = list(zip(*group.gather(own), strict=True))
        furthest = [max(reports, key=lambda report: len(report[1])) for reports in slots]
        draws = tuple(Draw(*draw) for draw, _ in furthest)
        replaced = {slot: failures for slot, (_, failures) in enumerate(furthest) if failures}
        if all(draw == reports[0][0] for reports in slots for draw, _ in reports):
            return dataclasses.replace(micro_batch, replaced=replaced), batch
        if draws != micro_batch.draws:
            order = [dataclasses.replace(micro_batch, draws=draws)]
            [(micro_batch, batch)] = load_batches(dataset, order, workers=0, device=group.ranks.device)
            for slot, failures in micro_batch.replaced.items():
                replaced[slot] = replaced.get(slot, []) + failures
        micro_batch = dataclasses.replace(micro_batch, replaced=replaced)
    failures = [message for messages in micro_batch.replaced.values() for message in messages]
    raise UserError(
        "The ranks that share a micro-batch find no samples that all of them can read. Give all nodes the "
        f"same files. Among the failures: {first_few(failures)}"
    )


def _check_same_values(dataset: Samples, micro_batch: MicroBatch, batch: Batch, group: Group) -> None:
    """Raise `UserError` if the ranks have read other values for the same samples and seeds."""
    tensors = [tensor for tensor in tensors_in(batch) if tensor.layout == torch.strided and tensor.numel()]
    first, *others = group.gather([[tensor.shape, _some_values(tensor)] for tensor in tensors])
    for other in others:
        if [shape for shape, _ in other] != [shape for shape, _ in first] or not all(
            _are_close(ours, theirs) for (_, ours), (_, theirs) in zip(first, other, strict=True)
        ):
            samples = first_few([describe(dataset, draw.sample) for draw in micro_batch.draws])
            raise UserError(
                f"The ranks that share a micro-batch have read different values for the samples {samples}. "
                "Give all nodes the same files, and let the data set draw random numbers only from the "
                "global generators of torch, NumPy or Python."
            )


def _some_values(tensor: Tensor) -> list[float]:
    values = tensor.flatten()[:: tensor.numel() // VALUES_COMPARED + 1].cpu()
    return (values.abs() if values.is_complex() else values).double().nan_to_num(0, 0, 0).tolist()


def _are_close(ours: list[float], theirs: list[float]) -> bool:
    limit = TOLERANCE * max(map(abs, ours))
    return all(abs(one - other) <= limit for one, other in zip(ours, theirs, strict=True))
