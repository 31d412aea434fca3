"""Define a task that makes a chosen user mistake, and a classifier built on torchvision's ResNet."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ds_train.registry import DATASETS, TASKS
from ds_train.task import Loss, Task
from tests.support.toys import Fork


class Meter:
    level = 1.0


@TASKS.register_module()
class Faulty(Task):
    def __init__(self, fault: str):
        self.fault, self.level, self.noise, self.cache = fault, 1.0, np.random.default_rng(0), {}
        parts = dict(
            fork=Fork(7, marked=fault == "marked branch"), body=nn.Linear(7, 8), head=nn.Linear(8, 3)
        )
        parts["attention"] = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.nets, self.meter, self.sparse = {"main": nn.ModuleDict(parts)}, Meter(), torch.eye(2).to_sparse()

    def evaluate(self, batch):
        return [{"loss": self.loss("main", batch, 0).value}]

    def loss(self, net, batch, step):
        model, x = self.nets["main"], batch["x"] * self.cache.setdefault("gain", torch.tensor(2.0))
        x = model.body(model.fork(x, int(batch["index"][0]) if "branch" in self.fault else 0)).tanh()
        x = model.attention(x[:, None])[:, 0]
        if self.fault == "generator":
            x = x + torch.from_numpy(self.noise.normal(size=x.shape)).float()
        if self.fault == "entropy":
            x = x + torch.from_numpy(np.random.default_rng().normal(size=x.shape)).float()
        y = model.head(x)
        if self.fault == "weight":
            y = y + sum(parameter.square().sum() for parameter in model.head.parameters())
        if self.fault == "state":
            self.level = 0.7 * self.level + 0.3 * y.detach().mean().item()
        if self.fault == "helper":
            self.meter.level = 0.7 * self.meter.level + 0.3 * y.detach().mean().item()
        if self.fault in ("entropy", "harmless"):
            self.latest = y.detach()
        return Loss(F.mse_loss(y - self.level * self.meter.level, batch["y"]))


@DATASETS.register_module()
class Tints(torch.utils.data.Dataset):
    """Provide noise images, labelled by which of the three colour channels is stronger."""

    def __len__(self):
        return 96

    def __getitem__(self, index):
        return torch.randn(3, 64, 64) + torch.eye(3)[index % 3, :, None, None], index % 3


@TASKS.register_module()
class Classifier(Task):
    metrics = {"accuracy": "max"}

    def __init__(self):
        from torchvision.models import resnet18

        self.nets = {"resnet": resnet18(num_classes=3)}

    def loss(self, net, batch, step):
        return Loss(F.cross_entropy(self.nets["resnet"](batch[0]), batch[1]))

    def evaluate(self, batch):
        return [{"accuracy": float(hit)} for hit in self.nets["resnet"](batch[0]).argmax(1) == batch[1]]
