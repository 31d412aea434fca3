"""Defines the task of `scale.py`: a large transformer on a few tokens, which reports memory and traffic."""

import ctypes
import gc
import resource

import psutil
import torch
from jobs import report
from torch import Tensor, nn
from transformer import Block

from ds_train.registry import DATASETS, TASKS
from ds_train.task import Loss, Task

WIDTH = 1024


class _MallInfo(ctypes.Structure):
    """The struct that glibc's `mallinfo2` returns."""

    _fields_ = [("values", ctypes.c_size_t * 10)]


def allocated() -> int:
    """Return the bytes that glibc has allocated. Unlike the resident set, this counts untouched pages too."""
    gc.collect()
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = _MallInfo
    values = mallinfo().values
    return values[4] + values[7]  # These are the mapped blocks, and those in use on the heap.


@TASKS.register_module()
class Probed(Task):
    """A task that reports the memory before and after each micro-batch's forward pass."""

    def __init__(self, depth: int) -> None:
        import torch._inductor.compile_fx  # noqa: F401 (DeepSpeed will import it, and it is not model state)

        self.base_allocated, self.base_resident = allocated(), psutil.Process().memory_info().rss
        self.nets = {"main": nn.Sequential(*(Block(WIDTH) for _ in range(depth)))}
        self.count = sum(parameter.numel() for parameter in self.nets["main"].parameters())

    def loss(self, net: str, batch: Tensor, step: int) -> Loss:
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        before = allocated() - self.base_allocated
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - self.base_resident
        loss = self.nets[net](batch).float().square().mean()
        after = allocated() - self.base_allocated
        report(parameters=self.count, before=before, after=after, peak=peak, sent=sent)
        return Loss(loss)


@TASKS.register_module()
class Scaled(Task):
    """The same transformer at any width. With `frozen`, it is a bf16 base below one trained fp32 layer."""

    def __init__(self, width: int, depth: int, frozen: bool) -> None:
        blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        base = blocks.bfloat16().requires_grad_(False) if frozen else blocks
        self.nets = {"main": nn.Sequential(nn.Linear(WIDTH, width), base)}
        self.dtype = torch.bfloat16 if frozen else torch.float32

    def loss(self, net: str, batch: Tensor, step: int) -> Loss:
        first, base = self.nets[net]
        return Loss(base(first(batch).to(self.dtype)).float().square().mean())


@DATASETS.register_module()
class FewTokens:
    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> Tensor:
        return torch.randn(2, WIDTH)
