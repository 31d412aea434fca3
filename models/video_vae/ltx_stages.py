"""Runs one block of diffusers' LTX autoencoder on a video that arrives a few frames at a time.

diffusers_chunks.py wraps each block that mixes frames in a `Stage`, and so runs the network as a pipeline.
"""

from typing import Any

import torch
from torch import Tensor, nn

CONVOLUTION, RESIDUAL = "LTXVideoCausalConv3d", "LTXVideoResnetBlock3d"
DOWNSAMPLER, UPSAMPLER = "LTXVideoDownsampler3d", "LTXVideoUpsampler3d"


class NeedsMoreFrames(Exception):
    """Raised by a stage that needs more input before it can output another frame."""


def temporal_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the outermost blocks that mix frames.

    They run one after another, and the rest of the network treats each frame alone.
    """
    if type(module).__name__ in (CONVOLUTION, RESIDUAL, DOWNSAMPLER, UPSAMPLER):
        return [module]
    return [block for child in module.children() for block in temporal_blocks(child)]


class Stage:
    """Buffers a block's input, and calls the block on overlapping windows of it.

    The block pads each window in time. Only the output frames that this padding did not affect are passed on,
    so they equal those of one call on the whole video.
    """

    latest: Tensor
    """The last output frame, which stands in for the stage's output once it has finished."""

    def __init__(self, block: Any) -> None:
        self.forward, self.kind = block.forward, type(block).__name__
        # An output frame depends on this many earlier and later input frames.
        self.past_frames = self.future_frames = 0
        for layer in block.modules():
            if type(layer).__name__ == CONVOLUTION:
                reach = layer.kernel_size[0] - 1
                self.past_frames += reach if layer.is_causal else reach // 2
                self.future_frames += 0 if layer.is_causal else reach // 2
        # Input frame i is output frame i * up / down.
        self.up = block.stride[0] if self.kind == UPSAMPLER else 1
        strided = block.conv if self.kind == CONVOLUTION else block if self.kind == DOWNSAMPLER else None
        self.down = 1 if strided is None else strided.stride[0]
        self.seed = int(torch.randint(2**31, ()))
        self.frames: Tensor | None = None
        """The buffered input."""
        self.last_done = -1
        """The index in `frames` of the last frame whose output has been passed on."""

    def push(self, clip: Tensor, *conditions: Any) -> Tensor:
        """Take the next frames (B, C, T, H, W), and return the output that they complete."""
        self.frames = clip if self.frames is None else torch.cat([self.frames, clip], dim=2)
        return self._advance(self.future_frames, conditions)

    def finish(self, _: Tensor, *conditions: Any) -> Tensor:
        """Return the remaining output, which was held back in case more frames came."""
        return self._advance(0, conditions)

    def _advance(self, held_back: int, conditions: tuple[Any, ...]) -> Tensor:
        """Run the block on the buffer, return the new output, and drop the input that is no longer needed.

        The output for the last `held_back` input frames is left for a later call.
        """
        assert self.frames is not None
        last = self._aligned(self.frames.shape[2] - 1)
        if (ready := self._aligned(last - held_back)) <= self.last_done:
            raise NeedsMoreFrames
        if self.kind == RESIDUAL:  # The block may add noise, which must match in every window.
            conditions = conditions[0], torch.Generator(self.frames.device).manual_seed(self.seed)
        output = self.forward(self.frames[:, :, : last + 1], *conditions)
        first = self.last_done * self.up // self.down + 1 if self.last_done >= 0 else 0
        output = output[:, :, first : ready * self.up // self.down + 1]
        start = max(0, self._aligned(ready + 1 - max(1, self.past_frames)))
        # Views would keep the whole windows alive.
        self.frames, self.latest = self.frames[:, :, start:].clone(), output[:, :, -1:].clone()
        self.last_done = ready - start
        return output

    def _aligned(self, frame: int) -> int:
        """Round a frame's index down to a multiple of the block's temporal stride."""
        return frame - frame % self.down
