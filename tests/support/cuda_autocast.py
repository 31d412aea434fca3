"""Apply CUDA's autocast rules to CPU tensors, without keeping our own list of operations.

Each call is first made on fake CUDA tensors, where torch's real CUDA autocast decides its type. The CPU call
is then made in that type.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only


def _is_float(value):
    return torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float64


def _dtype_on_cuda(op, args, kwargs):
    def on_cuda(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")

    with (
        patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
        patch("torch.cuda.is_bf16_supported", lambda *_, **__: True),
        patch("torch.cuda._lazy_init", lambda: None),
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        torch.no_grad(),
        FakeTensorMode(),
        torch.autocast("cuda", torch.bfloat16),
    ):
        args, kwargs = tree_map_only(torch.Tensor, on_cuda, (args, kwargs))
        return tree_leaves(op(*args, **kwargs))[0].dtype


def _kernel(op, has_cuda_rule):
    known = {}

    def run(*args, **kwargs):
        with torch.autocast("cpu", enabled=False):
            if has_cuda_rule and any(map(_is_float, tree_leaves((args, kwargs)))):
                kind = repr(tree_map_only(torch.Tensor, lambda t: (t.dtype, t.ndim > 0), (args, kwargs)))
                dtype = known[kind] = known.get(kind) or _dtype_on_cuda(op, args, kwargs)
                args, kwargs = tree_map_only(_is_float, lambda tensor: tensor.to(dtype), (args, kwargs))
            return op(*args, **kwargs)

    return run


@contextmanager
def cuda_autocast_rules():
    """Make `torch.autocast("cpu")` cast tensors as `torch.autocast("cuda", torch.bfloat16)` does."""
    cuda, cpu = (
        set(torch._C._dispatch_get_registrations_for_dispatch_key(key))
        for key in ("AutocastCUDA", "AutocastCPU")
    )
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in (name for name in cuda | cpu if name.startswith("aten::")):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, _kernel(op, name in cuda), "AutocastCPU")
        yield
