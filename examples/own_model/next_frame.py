"""Shows how to write your own task: a small network predicts the next frame of a moving square."""

import torch
from torch import Tensor, nn

from ds_train.registry import DATASETS, TASKS
from ds_train.task import Batch, Loss, Record, Task


@DATASETS.register_module()
class MovingSquares(torch.utils.data.Dataset):
    """An ordinary PyTorch data set of two past frames (2, H, W) and the next one (1, H, W).

    ds-train seeds torch before it reads each sample, so the random numbers here are reproducible.
    """

    def __init__(self, length: int, side: int = 16) -> None:
        self.length, self.side = length, side

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        first = torch.zeros(self.side, self.side)
        first[:4, :4] = 1
        start, speed = torch.randint(self.side, (2,)), torch.randint(-1, 2, (2,))
        frames = torch.stack([first.roll((start + time * speed).tolist(), (0, 1)) for time in range(3)])
        return frames[:2], frames[2:]


class Block(nn.Sequential):
    checkpointable = True  # This makes the block a unit of activation checkpointing and compilation.

    def __init__(self, inputs: int, outputs: int) -> None:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="circular", bias=False)
        super().__init__(convolution, nn.BatchNorm2d(outputs), nn.GELU())


@TASKS.register_module()
class NextFrame(Task):
    """Trains a convolutional network on the squared error of the next frame.

    Training needs only `nets` and `loss`. `evaluate` and `metrics` add validation, and `preview` pictures.
    """

    metrics = {"error": "min"}

    def __init__(self, width: int = 32, depth: int = 3) -> None:
        blocks = [Block(width if number else 2, width) for number in range(depth)]
        self.predictor = nn.Sequential(*blocks, nn.Conv2d(width, 1, 1))
        self.nets = {"predictor": self.predictor}

    def errors(self, batch: Batch) -> Tensor:
        """Return the mean squared error of each sample."""
        past, future = batch
        return (self.predictor(past) - future).square().mean((1, 2, 3))

    def loss(self, net: str, batch: Batch, step: int) -> Loss:
        return Loss(self.errors(batch).mean())

    def evaluate(self, batch: Batch) -> list[Record]:
        return [{"error": error} for error in self.errors(batch)]

    def preview(self, batch: Batch) -> dict[str, Tensor]:
        """Draw the two past frames, the true next frame and the prediction side by side."""
        past, future = batch
        strip = torch.cat([*past[0], *future[0], *self.predictor(past)[0].clamp(0, 1)], dim=1)
        return {"frames": (255 * strip).byte()[..., None].expand(-1, -1, 3)}
