"""Runs one block of diffusers' LTX autoencoder on a video that arrives a few frames at a time."""

from typing import Any

import torch
from torch import Tensor, nn

CONVOLUTION, RESIDUAL = "LTXVideoCausalConv3d", "LTXVideoResnetBlock3d"
DOWNSAMPLER, UPSAMPLER = "LTXVideoDownsampler3d", "LTXVideoUpsampler3d"


class Waiting(Exception):
    """A stage has no new frame to pass on."""


def stages_of(module: nn.Module) -> list[nn.Module]:
    """Find the outermost blocks that mix frames. They form a chain, and the rest treats each frame alone."""
    if type(module).__name__ in (CONVOLUTION, RESIDUAL, DOWNSAMPLER, UPSAMPLER):
        return [module]
    return [block for child in module.children() for block in stages_of(child)]


class Stage:
    """Calls a block on overlapping windows, and passes on only the frames that the padding did not reach."""

    latest: Tensor
    """Its last frame, which stands in for its output once it has finished."""

    def __init__(self, block: Any) -> None:
        self.forward, self.kind = block.forward, type(block).__name__
        self.before = self.after = 0
        for layer in block.modules():
            if type(layer).__name__ == CONVOLUTION:
                reach = layer.kernel_size[0] - 1
                self.before += reach if layer.is_causal else reach // 2
                self.after += 0 if layer.is_causal else reach // 2
        # Input frame i is output frame i * up / down.
        self.up = block.stride[0] if self.kind == UPSAMPLER else 1
        strided = block.conv if self.kind == CONVOLUTION else block if self.kind == DOWNSAMPLER else None
        self.down = 1 if strided is None else strided.stride[0]
        self.seed = int(torch.randint(2**31, ()))
        self.frames: Tensor | None = None
        self.done = -1
        """The last of `frames` whose output has been passed on."""

    def push(self, clip: Tensor, *conditions: Any) -> Tensor:
        """Take the next frames (B, C, T, H, W), and return the output that they complete."""
        self.frames = clip if self.frames is None else torch.cat([self.frames, clip], dim=2)
        return self._advance(self.after, conditions)

    def finish(self, _: Tensor, *conditions: Any) -> Tensor:
        """Return the output that waited for frames after the video's end."""
        return self._advance(0, conditions)

    def _advance(self, held_back: int, conditions: tuple[Any, ...]) -> Tensor:
        assert self.frames is not None
        last = self._aligned(self.frames.shape[2] - 1)
        if (ready := self._aligned(last - held_back)) <= self.done:
            raise Waiting
        if self.kind == RESIDUAL:  # It may add a pattern of noise, which is the same in all frames.
            conditions = conditions[0], torch.Generator(self.frames.device).manual_seed(self.seed)
        output = self.forward(self.frames[:, :, : last + 1], *conditions)
        first = self.done * self.up // self.down + 1 if self.done >= 0 else 0
        output = output[:, :, first : ready * self.up // self.down + 1]
        start = max(0, self._aligned(ready + 1 - max(1, self.before)))
        # Views would keep the whole windows alive.
        self.frames, self.latest = self.frames[:, :, start:].clone(), output[:, :, -1:].clone()
        self.done = ready - start
        return output

    def _aligned(self, frame: int) -> int:
        return frame - frame % self.down
