"""The simulated GPU refuses what CUDA refuses, and counts the waits that torch's documentation lists."""

import pytest
import torch
import torch.nn.functional as F

from ds_train.simulation.device import MixedDevicesError, SimulatedGpu
from tests.support.jobs import Job

WAITS = {
    "item": (lambda x: x.sum().item(), 1),
    "condition": (lambda x: 1 if x.any() else 0, 1),
    "list": (lambda x: x.tolist(), 1),
    "download": (lambda x: x.cpu(), 1),
    "mask": (lambda x: x[x > 0], 1),
    "nonzero": (lambda x: x.nonzero(), 1),
    "unique": (lambda x: x.unique(), 1),
    "upload": (lambda x: torch.ones(3).to(x.device), 1),
    "constant": (lambda x: torch.tensor([1.0, 2.0], device=x.device), 1),
    "new_tensor": (lambda x: x.new_tensor([1.0]), 1),
    "indices on the host": (lambda x: x[torch.arange(2)], 1),
    "inverse": (lambda x: torch.linalg.inv(x), 1),
    "arithmetic": (lambda x: (x @ x + torch.tensor(2.0)).softmax(0)[1:, 0], 0),
    "where": (lambda x: torch.where(x > 0, x, 0), 0),
    "non-blocking upload": (lambda x: torch.ones(3).to(x.device, non_blocking=True), 0),
    "indices on the GPU": (lambda x: x[torch.arange(2, device=x.device)], 0),
    "host arithmetic": (lambda x: torch.ones(3).sum().item(), 0),
}
MIXES = [
    lambda x: x + torch.ones(3),
    lambda x: torch.cat([x, torch.ones(1, 3)]),
    lambda x: F.linear(x, torch.ones(2, 3)),
    lambda x: torch.ones(3)[x[0].long()],
    lambda x: x.gather(0, torch.zeros(1, 3, dtype=torch.long)),
]


def try_operations(device_type):
    gpu = SimulatedGpu(device_type)
    with gpu.installed():
        x = torch.empty(3, 3, device=gpu.device)
        for name, (operation, expected) in WAITS.items():
            gpu.waits.clear()
            operation(x)
            assert gpu.waits.total() == expected, name
            assert all(place.startswith(__file__) for place in gpu.waits), gpu.waits
        for mix in MIXES:
            with pytest.raises(MixedDevicesError):
                mix(x)
        lengths = torch.tensor([2, 0, 5]).to(gpu.device)
        assert (lengths.cumsum(0)[lengths > 0]).tolist() == [2, 7]
        try:
            torch.nn.utils.rnn.pack_padded_sequence(x, torch.tensor([3, 2, 1]))
        except RuntimeError as error:  # It need not be simulated, but its lengths must be on the CPU.
            assert not isinstance(error, MixedDevicesError)
        if device_type == "cuda":
            with pytest.raises(MixedDevicesError):
                x.numpy()
            with pytest.raises(MixedDevicesError):
                torch.randn(3, generator=torch.Generator(), device=x.device)
            assert x.numpy(force=True).shape == (3, 3)
            with torch.autocast("cuda", torch.bfloat16):  # A CPU's autocast would leave the softmax in bf16.
                assert ((x @ x).dtype, (x @ x).softmax(0).dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("device_type", ["cuda", "meta"])
def test_waits_and_mixed_devices_are_found(device_type):
    Job(try_operations, device_type).finish().ok()
