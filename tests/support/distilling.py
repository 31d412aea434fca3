"""Define a task that gets weights from its constructor, pretrained parts and `finish_initial_weights`."""

import json

import torch
from safetensors.torch import load_file
from torch import nn

from ds_train.registry import MODELS, TASKS
from ds_train.task import Loss, Pretrained, Task


@MODELS.register_module()
class Student(nn.Linear):
    def __init__(self, pretrained: str | None = None, settings: str | None = None):
        super().__init__(7, 3)
        if pretrained:
            self.load_state_dict(load_file(pretrained))


@TASKS.register_module()
class WithOptionalHelper(Task):
    """Build an optional helper first, so that it draws random numbers before the network does."""

    def __init__(self, perceptual: bool = False):
        self.helpers = {"perceptual": nn.Linear(3, 3)} if perceptual else {}
        self.nets = {"main": nn.Linear(7, 3)}

    def loss(self, net, batch, step):
        return Loss(self.nets[net](batch["x"]).square().mean())


@TASKS.register_module()
class Distilling(Task):
    metrics = {"error": "min"}

    def __init__(
        self,
        student: nn.Module,
        refiner: nn.Module | None = None,
        teacher: str | None = None,
        refiner_start: str | None = None,
        own_start: str | None = None,
        reference: bool = False,
        kind: str = "square",
    ):
        if own_start:
            student.load_state_dict(load_file(own_start))
        self.nets = {"student": student} | ({"refiner": refiner} if refiner else {})
        self.helpers = {name: nn.Linear(7, 3) for name in ("teacher", "projection", "reference")}
        self.paths, self.reference, self.kind = (
            {"teacher": teacher, "refiner": refiner_start},
            reference,
            kind,
        )

    def pretrained_parts(self):
        modules = self.helpers | self.nets
        return [
            Pretrained(f"task.{name}", path, modules[name], dict) for name, path in self.paths.items() if path
        ]

    def finish_initial_weights(self, loaded):
        if self.reference:
            self.helpers["reference"].load_state_dict(self.nets["student"].state_dict())

    def active_net(self, step):
        return list(self.nets)[step % len(self.nets)]

    def loss(self, net, batch, step):
        target = sum(helper(batch["x"]) for helper in self.helpers.values())
        return Loss(getattr(self.nets[net](batch["x"]) - target, self.kind)().mean())

    def evaluate(self, batch):
        return [{"error": self.loss("student", {"x": x}, 0).value} for x in batch["x"]]

    def predict(self, source, destination, using: str = "student"):
        modules = self.helpers | self.nets
        destination.write_text(
            json.dumps({name: modules[name](torch.ones(7)).tolist() for name in using.split("+")})
        )
