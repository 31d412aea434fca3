"""Register a user's own optimizer, and a format for another project's weight files."""

import torch

from ds_train.formats import Format, ImportedModel
from ds_train.registry import FORMATS, OPTIMIZERS


@OPTIMIZERS.register_module()
class Harmonic(torch.optim.Optimizer):
    """Run gradient descent with the rate lr / n at step n. The count n is its only state."""

    def __init__(self, params, lr: float):
        super().__init__(params, dict(lr=lr))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                count = self.state[weight]["count"] = float(self.state[weight].get("count", 0)) + 1
                weight.sub_(weight.grad, alpha=group["lr"] / count)


@FORMATS.register_module()
class Nested(Format):
    def read(self, file):
        return ImportedModel({"main": file.content["nested"]}) if "nested" in list(file.content) else None
