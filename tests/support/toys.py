"""Define small tasks and data sets, and register them as a user would."""

import os
import random
import signal
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ds_train.errors import Unreadable, UserError
from ds_train.registry import DATASETS, MODELS, TASKS
from ds_train.task import Loss, Task


@DATASETS.register_module()
class Points:
    """Provide fixed points, with noise from torch, NumPy and `random` added in training.

    If `trail` names a file, the index of every sample that is read is appended to it.
    """

    def __init__(
        self, size: int = 20, trail: str | None = None, unreadable: int | None = None, training=True
    ):
        self.x = torch.randn(size, 7, generator=torch.Generator().manual_seed(size))
        self.trail, self.unreadable, self.training = trail, unreadable, training

    def __len__(self):
        return len(self.x)

    def describe(self, index):
        return f"point-{index}"

    def __getitem__(self, index):
        if index == self.unreadable:
            raise UserError(f"point-{index} is unreadable")
        if self.trail:
            with open(self.trail, "a") as file:  # noqa: PTH123
                file.write(f"{index}\n")
        noise = torch.randn(7) + np.random.rand() + random.random() if self.training else 0
        return {"x": self.x[index] + 0.1 * noise, "y": self.x[index, :3].sin(), "index": index}


@DATASETS.register_module()
class Patchy(Points):
    def __init__(self, broken: list[int], size: int = 20, training=True):
        super().__init__(size, training=training)
        self.broken = broken

    def __getitem__(self, index):
        if index in self.broken:
            raise Unreadable(f"point-{index}", "is broken")
        return super().__getitem__(index)


@DATASETS.register_module()
class Noise:
    """Provide random clips for the video VAE, without the cost of decoding."""

    def __init__(self, size: int = 7, frames: int = 5, side: int = 16):
        generator = torch.Generator().manual_seed(size)
        self.clips = torch.randint(256, (size, frames, side, side, 3), dtype=torch.uint8, generator=generator)

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, index):
        return {"video": self.clips[index]}


class Block(nn.Module):
    checkpointable = True

    def __init__(self, inputs, outputs, dropout):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        self.norm = nn.BatchNorm1d(outputs)
        self.dropout = dropout

    def forward(self, x):
        hidden = self.linear(x)
        return F.dropout(hidden + 0.1 * self.norm(hidden).tanh(), self.dropout, self.training)


class Fork(nn.Module):
    """Run one of two layers of the same shape, chosen by the sample's index."""

    def __init__(self, width, marked):
        super().__init__()
        self.even, self.odd = nn.Linear(width, width), nn.Linear(width, width)
        self.data_dependent = marked

    def forward(self, x, index):
        return (self.odd if index % 2 else self.even)(x)


@MODELS.register_module()
class Mlp(nn.Module):
    """Combine the cases that are hard to shard in one small network.

    It has sizes that split unevenly over ranks, a tied layer, a scalar, an unused layer and a constant.
    """

    def __init__(self, width: int = 13, dropout: float = 0.2, fork: str | None = None):
        super().__init__()
        self.fork = fork and Fork(7, marked=fork == "marked")
        self.first = Block(7, width, dropout)  # Its input needs no gradient.
        self.second = Block(width, width, dropout)
        self.again = nn.Linear(width, width)
        self.again.weight = self.second.linear.weight
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 3)
        self.unused = nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.tensor(0.9))
        self.register_buffer("constant", torch.tensor([0.1, 1 / 3, torch.inf]))

    def forward(self, x, index=0):
        x = self.fork(x, index) if self.fork else x
        return self.gain * self.head(self.norm(self.again(self.second(self.first(x))))) + self.constant[0]


@TASKS.register_module()
class Regression(Task):
    """Fit the points with a squared error, and optionally inject a failure.

    `mishap` happens at `steps`, in the micro-batch that holds `sample`, or on the last rank if that is None.
    """

    metrics = {"error": "min"}

    def __init__(
        self,
        model: nn.Module,
        scale: float = 1.0,
        mishap: str | None = None,
        steps: tuple[int, ...] = (),
        sample: int | None = None,
        pause: float = 0.0,
    ):
        self.nets = {"main": model}
        self.scale, self.mishap, self.steps, self.sample, self.pause = scale, mishap, steps, sample, pause

    def befalls(self, batch, step):
        last = int(os.getenv("RANK", 0)) + 1 == int(os.getenv("WORLD_SIZE", 1))
        return step in self.steps and (last if self.sample is None else self.sample in batch["index"])

    def predict_points(self, batch):
        model = self.nets["main"]
        return model(batch["x"], int(batch["index"][0])) if model.fork else model(batch["x"])

    def loss(self, net, batch, step):
        error = F.mse_loss(self.predict_points(batch).float(), batch["y"])
        extra = torch.zeros_like(error)
        match self.mishap if self.befalls(batch, step) else None:
            case "nan":
                extra = error * torch.nan
            case "infinite loss":
                extra = extra + torch.inf
            case "nan gradient":
                extra = (error - error.detach()).sqrt() * 0
            case "overflow":
                extra = error * 1e6
            case "crash":
                raise ZeroDivisionError("the task has a bug")
            case "hang":
                time.sleep(600)
            case "crash once" if "DS_TRAIN_RESTARTED" not in os.environ:
                signal.raise_signal(signal.SIGKILL)
            case str(name) if name.startswith("SIG"):
                signal.raise_signal(getattr(signal, name))
        time.sleep(self.pause)
        return Loss(self.scale * (error + extra), {"error": error, "extra": extra})

    def evaluate(self, batch):
        if (
            self.mishap == "stop in evaluation"
            and self.nets["main"].first.norm.num_batches_tracked in self.steps
        ):
            self.evaluations = getattr(self, "evaluations", 0) + 1
            if "STOP_AT_CALL" in os.environ and self.evaluations == int(os.environ["STOP_AT_CALL"]):
                signal.raise_signal(signal.SIGTERM)
        errors = (self.predict_points(batch).float() - batch["y"]).square().mean(dim=1)
        return [{"error": error, "index": index} for error, index in zip(errors, batch["index"], strict=True)]

    def summarize(self, records):
        indices = [record["index"] for record in records]
        return super().summarize(records) | {
            "count": len(records),
            "in_order": indices == sorted(set(indices)),
        }


@MODELS.register_module()
class SmoothCritic(nn.Sequential):
    """Stand in for a user's own discriminator."""

    def __init__(self, dropout: float = 0.3):
        layers = nn.Conv3d(3, 5, 3, 2, bias=False), nn.BatchNorm3d(5), nn.Tanh(), nn.Dropout(dropout)
        super().__init__(*layers, nn.Conv3d(5, 1, 1))


# ZeRO-3 keeps small parameters gathered, so a tiny model would pass by luck.
STRICT_ZERO = dict(
    stage3_param_persistence_threshold=0,
    stage3_max_reuse_distance=0,
    stage3_max_live_parameters=200,
    sub_group_size=100,
    reduce_bucket_size=120,
)


def regression(**sections):
    return (
        dict(
            custom_imports=["tests.support.toys"],
            task=dict(type="Regression", model=dict(type="Mlp")),
            data=dict(train=dict(type="Points"), batch_size=24, micro_batch_size=4, num_workers=0),
            optim=dict(
                type="SGD",
                lr=0.05,
                momentum=0.9,
                weight_decay=0.01,
                clip_grad_norm=1.5,
                groups=[dict(match="head", lr_mult=0.5), dict(match="norm.bias", frozen=True)],
            ),
            ema=dict(decay=0.7),
            engine=dict(precision="fp32", tf32=False, deepspeed=dict(zero_optimization=STRICT_ZERO)),
            train=dict(length=5),
            logging=dict(every=1, count_flops=False),  # Counting FLOPs takes a fifth of a toy job's time.
        )
        | sections
    )


def gan(**sections):
    """Return a config for the real video VAE task at its smallest size."""
    model = dict(
        type="WFVAE",
        latent_dim=2,
        base_channels=4,
        encoder_num_resblocks=1,
        decoder_num_resblocks=1,
        encoder_energy_flow_hidden_size=4,
        decoder_energy_flow_hidden_size=4,
        connect_res_layer_num=0,
        norm_type="layernorm",
        t_interpolation="trilinear",
        dropout=0.1,
    )
    zero = STRICT_ZERO | dict(sub_group_size=8000, reduce_bucket_size=20000)
    return regression(
        **dict(
            task=dict(
                type="VideoVAE",
                model=model,
                discriminator=dict(type="PatchDiscriminator3D", width=3, depth=2),
                disc_start=1,
            ),
            data=dict(train=dict(type="Noise"), batch_size=6, num_workers=0),
            optim=dict(
                type="SGD",
                lr=1e-4,
                momentum=0.9,
                clip_grad_norm=300.0,
                nets=dict(discriminator=dict(lr=0.02, clip_grad_norm=0.5)),
            ),
            engine=dict(precision="fp32", tf32=False, deepspeed=dict(zero_optimization=zero)),
            train=dict(length=4),
        )
        | sections
    )
