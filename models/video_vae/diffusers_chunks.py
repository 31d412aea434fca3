"""Runs diffusers' video autoencoders on a long video chunk by chunk, with the same result as one call.

Every chunk goes through the library's own `encode` or `decode`, so its patching, clamping and spatial tiling
stay as they are. The library carries state, such as the caches of causal convolutions, only within one call.
This module keeps that state between calls, by temporarily replacing the network's `forward`.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_train.models.video_vae.ltx_stages import NeedsMoreFrames, Stage, temporal_blocks
from ds_train.patching import patched

State = dict[str, Any]
"""What one spatial tile keeps between chunks, such as its convolutions' caches."""


@dataclass(frozen=True)
class ChunkRunner:
    """Encodes or decodes one video in chunks. All clips are (1, C, T, H, W)."""

    vae: Any
    encodes: bool
    """True to encode, and False to decode."""
    library_call: Callable[[Tensor], Tensor]
    """Calls the library's `encode` or `decode`, which treats each clip as a whole video."""
    tile_states: dict[int, State] = field(default_factory=lambda: defaultdict(dict))
    """What is kept between chunks, for each spatial tile. Without tiling there is one tile."""

    @property
    def network(self) -> Any:
        return self.vae.encoder if self.encodes else self.vae.decoder

    def run(self, chunks: Iterable[Tensor], frames: int) -> Iterator[Tensor]:
        """Yield the output piece by piece. The chunks may have any lengths, which add up to `frames`."""
        return _METHOD_BY_ARCHITECTURE[type(self.vae).__name__](self, chunks, frames)

    def call_with_state(self, forward: Callable[..., Any], clip: Tensor) -> Tensor:
        """Call the library on `clip`, with the network's `forward` replaced meanwhile.

        The library calls the network once for each spatial tile. Each such call becomes
        `forward(original_forward, that tile's state, ...)`.
        """
        original, tiles = self.network.forward, itertools.count()

        def stateful_forward(*args: Any, **kwargs: Any) -> Any:
            return forward(original, self.tile_states[next(tiles)], *args, **kwargs)

        with patched(self.network, forward=stateful_forward):
            return self.library_call(clip)


def _windows(chunks: Iterable[Tensor], first: int, later: int, overlap: int = 0) -> Iterator[Tensor]:
    """Regroup a video's chunks into windows of `first` frames, and then of `later` frames.

    Each window also includes the next `overlap` frames. The last windows may be shorter.
    """
    buffer, hop = None, first
    for chunk in chunks:
        buffer = chunk if buffer is None else torch.cat([buffer, chunk], dim=2)
        while buffer.shape[2] >= hop + overlap:
            yield buffer[:, :, : hop + overlap]
            buffer, hop = buffer[:, :, hop:], later
    while buffer is not None and buffer.shape[2]:
        yield buffer[:, :, : hop + overlap]
        buffer, hop = buffer[:, :, hop:], later


def _wan(runner: ChunkRunner, chunks: Iterable[Tensor], frames: int) -> Iterator[Tensor]:
    """Run Wan on frame 0, then on 4 frames or 1 latent frame at a time, keeping its convolution caches."""

    def forward(original: Any, state: State, clip: Tensor, feat_cache: list[Any], **kwargs: Any) -> Tensor:
        if not runner.encodes:
            kwargs["first_chunk"] = not state
        return original(clip.transpose(0, 2), feat_cache=state.setdefault("cache", feat_cache), **kwargs)

    for window in _windows(chunks, 1, 4 if runner.encodes else 1):
        # The library would split the first frame off, so the frames pass through it as a batch.
        yield runner.call_with_state(forward, window.transpose(0, 2))


def _cogvideox(runner: ChunkRunner, chunks: Iterable[Tensor], frames: int) -> Iterator[Tensor]:
    """Run CogVideoX in the library's own steps, keeping its convolution caches.

    Other steps would change the result, since its group norms take their statistics over one step.
    """

    def forward(original: Any, state: State, clip: Tensor, conv_cache: None) -> tuple[Tensor, None]:
        result, state["cache"] = original(clip, conv_cache=state.get("cache"))
        return result, None

    vae = runner.vae
    step = vae.num_sample_frames_batch_size if runner.encodes else vae.num_latent_frames_batch_size
    for window in _windows(chunks, step + frames % step, step):
        yield runner.call_with_state(forward, window)


def _hunyuan(runner: ChunkRunner, chunks: Iterable[Tensor], frames: int) -> Iterator[Tensor]:
    """Run Hunyuan on the overlapping windows into which the library cuts a long video, and blend them."""
    vae = runner.vae
    in_frames = vae.tile_sample_min_num_frames, vae.tile_sample_stride_num_frames
    in_latents = tuple(count // vae.temporal_compression_ratio for count in in_frames)
    length, hop = in_frames if runner.encodes else in_latents
    result_length, result_hop = in_latents if runner.encodes else in_frames
    previous = None
    for window in _windows(chunks, hop, hop, overlap=length + 1 - hop):
        if previous is not None and window.shape[2] == 1:
            return
        with patched(vae, use_framewise_encoding=False, use_framewise_decoding=False):
            result = runner.library_call(window)
        if previous is not None:
            result = vae.blend_t(previous, result[:, :, 1:], result_length - result_hop)
        yield result[:, :, : result_hop + (previous is None)]
        previous = result


def _ltx(runner: ChunkRunner, chunks: Iterable[Tensor], frames: int) -> Iterator[Tensor]:
    """Run LTX as a pipeline of blocks, each of which buffers the few frames that it needs.

    At the end of the video the blocks are emptied one after another. Overlapping windows of the video would
    not do, since the whole decoder looks hundreds of frames to both sides.
    """
    vae, blocks = runner.vae, temporal_blocks(runner.network)

    def forward(flushing: int, original: Any, state: State, clip: Tensor, *args: Any) -> Tensor:
        if not state:
            state["stages"] = [Stage(block) for block in blocks]
        positions = itertools.count()

        def run(stage: Stage, *inputs: Any) -> Tensor:
            if (position := next(positions)) < flushing:
                return stage.latest
            return stage.finish(*inputs) if position == flushing else stage.push(*inputs)

        with ExitStack() as patches:
            for block, stage in zip(blocks, state["stages"], strict=True):
                patches.enter_context(patched(block, forward=partial(run, stage)))
            try:
                return original(clip, *args)
            except NeedsMoreFrames:  # The library's tiling still needs the right height and width.
                ratio = vae.spatial_compression_ratio
                sides = (side // ratio if runner.encodes else side * ratio for side in clip.shape[3:])
                return clip.new_zeros(1, 2, 0, *sides)

    # `flushing` is the index of the block that is being emptied, or -1 while there is still input.
    remaining, flushing = iter(chunks), -1
    chunk = next(remaining)
    while flushing < len(blocks):
        result = runner.call_with_state(partial(forward, flushing), chunk)
        if result.shape[2]:
            yield result
        if (following := next(remaining, None)) is None:
            # The video has ended. Further calls need an input only so that the library cuts the same tiles.
            following, flushing = chunk[:, :, :1], flushing + 1
        chunk = following


_METHOD_BY_ARCHITECTURE = {
    "AutoencoderKLWan": _wan,
    "AutoencoderKLCogVideoX": _cogvideox,
    "AutoencoderKLHunyuanVideo": _hunyuan,
    "AutoencoderKLLTXVideo": _ltx,
}
