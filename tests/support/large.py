"""Define tasks as users of large models write them, at a size that a test can afford."""

import resource

import torch
from torch import nn

from ds_train.registry import TASKS
from ds_train.task import Loss, Task
from tests.support.brought import WIDTH, brought, small_pretrained_model


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def read_mib():
    with open("/proc/self/io") as counters:  # noqa: PTH123
        return int(counters.read().split()[1]) / 2**20


def stack(width, depth):
    return nn.Sequential(
        nn.Linear(WIDTH, width), *(nn.Linear(width, width, bias=False) for _ in range(depth))
    )


@TASKS.register_module()
class MostlyFrozen(Task):
    """Train the first layer of a deep stack, and print the memory and the reading that starting it took."""

    def __init__(self, width: int, depth: int, file: str | None = None):
        self.before = peak_mib(), read_mib()
        self.nets = {"main": (net := stack(width, depth))}
        if file:
            from safetensors.torch import load_file

            net.load_state_dict(load_file(file))
        net[1:].requires_grad_(False)

    def loss(self, net, batch, step):
        print("started with", peak_mib() - self.before[0], read_mib() - self.before[1], flush=True)
        return Loss(self.nets["main"](batch.x).square().mean())


@TASKS.register_module()
class Lora(Task):
    def __init__(self, folder: str):
        from peft import LoraConfig, get_peft_model

        base = type(small_pretrained_model("transformers")).from_pretrained(folder, dtype=torch.float32)
        adapter = LoraConfig(r=2, lora_alpha=6, target_modules=["query", "dense"], init_lora_weights=False)
        self.nets = {"main": get_peft_model(base, adapter).train()}

    def loss(self, net, batch, step):
        return Loss((self.nets["main"](inputs_embeds=batch.x)[0] - batch.x).square().mean())


@TASKS.register_module()
class Unrecordable(Task):
    def __init__(self):
        self.nets = {"main": nn.Linear(WIDTH, WIDTH)}
        self.nets["main"].register_buffer("grown", torch.zeros(2).resize_(3).fill_(1))

    def loss(self, net, batch, step):
        return Loss(self.nets["main"](batch.x).square().mean())


def large(**task):
    return brought("Plain", task=task, custom_imports=["tests.support.large"])
