"""Registers the model and data of `transformer.py` as a task and a data set of ds-train."""

from torch import Tensor
from transformer import Tokens, Transformer

from ds_train.registry import DATASETS, TASKS
from ds_train.task import Loss, Task

DATASETS.register_module(module=Tokens)


@TASKS.register_module()
class TransformerTask(Task):
    def __init__(self) -> None:
        self.nets = {"main": Transformer()}

    def loss(self, net: str, batch: Tensor, step: int) -> Loss:
        return Loss(self.nets[net](batch))
