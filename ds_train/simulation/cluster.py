"""Makes this process rank 0 of a cluster of simulated GPUs, for torch, DeepSpeed and ds-train."""

import importlib
import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore  # Importing it registers the backend.
from torch.utils._pytree import tree_map_only

from ds_train.distributed.ranks import Ranks
from ds_train.engine import internals
from ds_train.engine.sequence.exchange import Exchange
from ds_train.engine.sequence.stand_in import StandInExchange
from ds_train.engine.zero3.call_order import CallOrder
from ds_train.optim.whole_matrices import WholeMatrices
from ds_train.patching import patched
from ds_train.simulation.device import SimulatedGpu, in_common_dtype

GPUS_PER_NODE = 8
"""A job that would not fill such nodes gets the largest ones that it does fill."""


@dataclass(frozen=True)
class SimulatedRanks(Ranks):
    """Rank 0 of a job whose other ranks always say the same as it does."""

    @property
    def device(self) -> torch.device:
        return torch.device("meta")

    def gather(self, value: Any) -> list[Any]:
        return Ranks().gather(value) * self.size

    def gather_in_group(self, value: Any, size: int) -> list[Any]:
        return Ranks().gather(value) * size


@contextmanager
def simulated_cluster(size: int) -> Iterator[tuple[Ranks, SimulatedGpu]]:
    """Join torch's fake process group as rank 0 of `size`, and yield that rank and its GPU."""
    gpu = SimulatedGpu("meta")
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(size))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    accelerator = _Accelerator(gpu, node_size := math.gcd(size, GPUS_PER_NODE))
    deepspeed.accelerator.set_accelerator(accelerator)
    internals.replace_quantiser_kernels(_QuantiserKernels())
    streams = {name: getattr(accelerator, name) for name in ("Stream", "stream", "current_stream")}
    optimizers = importlib.import_module("torch.optim.optimizer")
    with (
        gpu.installed(),
        patched(torch.cuda, **streams),
        patched(optimizers, _get_fused_kernels_supported_devices=lambda: ["cpu", "meta"]),
        patched(CallOrder, _wait_for_all_to_depart=lambda *_: None),  # The others always depart with it.
        # Muon's exchange depends on which pieces the other ranks hold, which an echo cannot say.
        patched(WholeMatrices, apply=lambda _self, _function, _masters, pieces, _dtype: pieces),
        patched(Exchange, connect=StandInExchange.connect),  # Nor can it say how many tokens they have.
        _autocast_on_meta(),
    ):
        yield SimulatedRanks(size=size, local_size=node_size), gpu


@contextmanager
def _autocast_on_meta() -> Iterator[None]:
    """Stand in for autocast, which the meta device lacks. Inputs of different dtypes are made to agree."""

    def for_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = tree_map_only(str, lambda name: "cpu" if name == "meta" else name, (args, kwargs))
            return function(*args, **kwargs)

        return call

    def casting(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: function(*in_common_dtype(args), **kwargs)

    queries = {name: for_cpu(getattr(torch, name)) for name in ("get_autocast_dtype", "is_autocast_enabled")}
    convolutions = [f"{kind}{axes}d" for kind in ("conv", "conv_transpose") for axes in (1, 2, 3)]
    layers = {name: casting(getattr(F, name)) for name in (*convolutions, "scaled_dot_product_attention")}
    with (
        patched(torch, **queries),
        patched(torch.autocast, __init__=for_cpu(torch.autocast.__init__)),
        patched(F, **layers),
    ):
        yield


class _Accelerator(CPU_Accelerator):
    """What DeepSpeed knows of a device. This one has streams, so DeepSpeed takes its paths for a GPU."""

    def __init__(self, gpu: SimulatedGpu, node_size: int) -> None:
        super().__init__()
        self.gpu, self.node_size = gpu, node_size

        class Stream(torch.Stream):
            """A stream or an event that is always done. Only the host's waiting for it is recorded."""

            def __new__(cls, *_: Any, **__: Any) -> "Stream":
                return super().__new__(cls, device="cpu")

            def __init__(self, *_: Any, **__: Any) -> None: ...
            def wait_stream(self, stream: Any) -> None: ...
            def wait_event(self, event: Any) -> None: ...
            def record(self, stream: Any = None) -> None: ...

            def synchronize(self) -> None:
                gpu.wait()

        self.stream_class = Stream

    @property
    def Stream(self) -> type:
        return self.stream_class

    Event = Stream

    def current_stream(self, device_index: Any = None) -> Any:
        return self.stream_class()

    default_stream = current_stream

    def stream(self, stream: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def synchronize(self, device_index: Any = None) -> None:
        self.gpu.wait()

    def is_synchronized_device(self) -> bool:
        return False

    def use_host_timers(self) -> bool:
        return True

    def device_name(self, device_index: Any = None) -> str:
        return "meta"

    current_device_name = device_name

    def on_accelerator(self, tensor: Tensor) -> bool:
        return tensor.is_meta

    def device_count(self) -> int:
        return self.node_size

    def available_memory(self, device_index: Any = None) -> int:
        return 2**62

    def is_fp16_supported(self) -> bool:
        return True

    def pin_memory(self, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        return tensor

    def _tensor_type(self, dtype: torch.dtype) -> Any:
        return lambda data: torch.tensor(data, dtype=dtype, device="meta")

    ByteTensor = property(lambda self: self._tensor_type(torch.uint8))
    FloatTensor = property(lambda self: self._tensor_type(torch.float32))


class _QuantiserKernels:
    """The shapes of ZeRO++'s CUDA kernels. They raise where the real ones would return garbage."""

    Symmetric = None

    def quantize(self, values: Tensor, groups: int, bits: int, _kind: None) -> tuple[Tensor, Tensor]:
        if values.dtype != torch.float16 or values.numel() % (8 * groups):
            raise RuntimeError(f"ZeRO++ cannot quantise {values.shape} of {values.dtype} in {groups} groups.")
        shape = values.shape if bits == 8 else (values.numel() // 2,)
        return values.new_empty(shape, dtype=torch.int8), values.new_empty(groups, 1, dtype=torch.float32)

    def dequantize(self, values: Tensor, _scales: Tensor, _groups: int, bits: int, _kind: None) -> Tensor:
        return values.new_empty(*values.shape[:-1], values.shape[-1] * 8 // bits, dtype=torch.float16)

    def swizzle_quant(
        self, values: Tensor, groups: int, bits: int, kind: None, _stages: int, nodes: int, gpus: int
    ) -> tuple[Tensor, Tensor]:
        if groups % (nodes * gpus):
            raise RuntimeError(f"ZeRO++ cannot share out {groups} groups among {nodes * gpus} ranks.")
        return self.quantize(values, groups, bits, kind)

    def quantized_reduction(
        self, values: Tensor, scales: Tensor, _in_groups: int, groups: int, _bits: int, _kind: None, gpus: int
    ) -> tuple[Tensor, Tensor]:
        return values.new_empty(len(values) // gpus), scales.new_empty(groups, 1)
