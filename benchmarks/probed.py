"""A large transformer on a few tokens, which reports the memory and the traffic of its job."""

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


class _HeapFigures(ctypes.Structure):
    _fields_ = [("values", ctypes.c_size_t * 10)]


def allocated() -> int:
    """The bytes that glibc has handed out. Unlike the resident set, it counts untouched pages too."""
    gc.collect()
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = _HeapFigures
    values = mallinfo().values
    return values[4] + values[7]  # Mapped blocks, and those in use on the heap.


@TASKS.register_module()
class Probed(Task):
    """It reports before and after each micro-batch's forward pass."""

    def __init__(self, depth: int) -> None:
        import torch._inductor.compile_fx  # noqa: F401 (DeepSpeed will import it, and it is not model state)

        self.empty = allocated(), psutil.Process().memory_info().rss
        self.nets = {"main": nn.Sequential(*(Block(WIDTH) for _ in range(depth)))}
        self.count = sum(each.numel() for each in self.nets["main"].parameters())

    def loss(self, net: str, batch: Tensor, step: int) -> Loss:
        sent, before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent, allocated() - self.empty[0]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - self.empty[1]
        loss = self.nets[net](batch).float().square().mean()
        report(parameters=self.count, before=before, after=allocated() - self.empty[0], peak=peak, sent=sent)
        return Loss(loss)


@DATASETS.register_module()
class FewTokens:
    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> Tensor:
        return torch.randn(2, WIDTH)
