"""The yardstick: a PyTorch loop in one process, without DeepSpeed. It also watches for the usual causes."""

import json
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ds_train.commands.verify.causes import Observer
from ds_train.config.schema import Config
from ds_train.data.loader import read_batch
from ds_train.data.order import seed_host
from ds_train.distributed.ranks import Ranks
from ds_train.engine.extra_state import StepExtraState
from ds_train.engine.losses import unpack_loss
from ds_train.storage.module_state import as_stored, saved_buffers
from ds_train.task import Task
from ds_train.training.setup import set_up
from ds_train.weights.warm_start import load_initial_weights

FIRST, LAST, FINDINGS = "first.safetensors", "last.safetensors", "findings.json"


def train_plainly(config: Config, folder: Path) -> None:
    setup = set_up(config, cuda=False)
    task, dataset = setup.task, setup.datasets["train"]
    load_initial_weights(task, config.init_from)
    for helper in task.helpers.values():
        helper.requires_grad_(False).eval()
    trained = {
        net.name: [each for each in net.module.train().parameters() if each.requires_grad]
        for net in setup.nets
    }
    optimizers = {net.name: net.optimizer for net in setup.nets}
    extra_state = StepExtraState(task.nets.values(), Ranks())
    save_file(_state(task), folder / FIRST)

    observer, start, steps = (
        Observer(task, dataset),
        time.monotonic(),
        range(setup.clock.steps(config.train.length)),
    )
    for step in steps:
        net, before, after = task.active_net(step), _buffers(task), []
        for name, parameters in trained.items():
            for parameter in parameters:
                parameter.requires_grad_(name == net).grad = (
                    torch.zeros_like(parameter) if name == net else None
                )
        weights = []
        extra_state.begin_step()
        for micro_batch in setup.order.micro_batches(range(step, step + 1), rank=0, ranks=1):
            batch = read_batch(dataset, micro_batch)[1]
            seed_host(micro_batch.seed)
            with observer.watching(step):
                loss, measured = unpack_loss(task.loss(net, batch, step), torch.device("cpu"))
            if loss.requires_grad:
                (loss * measured.weight).backward()
            weights.append(measured.weight)
            after.append(_buffers(task))
            _set_buffers(task, before)
            extra_state.end_micro_batch()
        for gradient in (parameter.grad for parameter in trained[net] if parameter.grad is not None):
            gradient.div_(sum(weights) or 1)
        if torch.nn.utils.clip_grad_norm_(trained[net], config.optim.clip_grad_norm or torch.inf).isfinite():
            optimizers[net].step()
            extra_state.apply_step()
            _set_buffers(task, [_mean(values) for values in zip(*after, strict=True)])
        observer.note_attributes()
    seconds = (time.monotonic() - start) / len(steps)
    save_file(_state(task), folder / LAST)

    def same_loss_again() -> tuple[object, Tensor]:
        _set_buffers(task, before)
        batch = read_batch(dataset, micro_batch)[1]
        seed_host(micro_batch.seed)
        return batch, torch.as_tensor(task.loss(net, batch, step).value).detach()

    observer.try_repeating(same_loss_again)
    findings = {
        "seconds": seconds,
        "active": sorted({task.active_net(step) for step in steps}),
        "nets": list(task.nets),
    }
    findings["buffers"] = [
        f"{net}/{name}" for net, module in task.nets.items() for name, _, _ in saved_buffers(module)
    ]
    (folder / FINDINGS).write_text(json.dumps(findings | observer.findings()), encoding="utf-8")


def _state(task: Task) -> dict[str, Tensor]:
    return {
        f"{net}/{name}": as_stored(tensor).contiguous().clone()
        for net, module in task.nets.items()
        for name, tensor in [
            *module.named_parameters(),
            *((name, getattr(owner, own)) for name, owner, own in saved_buffers(module)),
        ]
    }


def _buffers(task: Task) -> list[Tensor]:
    return [
        getattr(owner, own).detach().clone()
        for net in task.nets.values()
        for _, owner, own in saved_buffers(net)
    ]


def _set_buffers(task: Task, values: list[Tensor]) -> None:
    places = (place for net in task.nets.values() for place in saved_buffers(net))
    for (_, owner, own), value in zip(places, values, strict=True):
        getattr(owner, own).data.copy_(value)


def _mean(values: tuple[Tensor, ...]) -> Tensor:
    first = values[0]
    if first.is_floating_point() or first.is_complex():
        return torch.stack(
            [value.to(torch.cdouble if first.is_complex() else torch.double) for value in values]
        ).mean(0)
    return (
        first.long()
        + torch.stack([value.long() - first.long() for value in values]).double().mean(0).round().long()
    )
