"""Runs diffusers' video autoencoders over a video of any length, with the result of one call on all of it.

Every piece goes through the library's own `encode` or `decode`, so its patching, clamping and spatial tiling
stay as they are. What it would carry from one piece to the next within a call is kept here between calls.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_train.models.video_vae.ltx_stages import Stage, Waiting, stages_of
from ds_train.patching import patched

State = dict[str, Any]


@dataclass(frozen=True)
class Half:
    """The encoding or the decoding of one autoencoder. All clips are (1, C, T, H, W)."""

    vae: Any
    encodes: bool
    whole: Callable[[Tensor], Tensor]
    """The library's call, on a clip that it takes for a whole video."""

    @property
    def network(self) -> Any:
        return self.vae.encoder if self.encodes else self.vae.decoder

    def in_chunks(self, chunks: Iterable[Tensor], frames: int) -> Iterator[Tensor]:
        """Yield the result for chunks of any lengths, which hold `frames` in all."""
        return _METHODS[type(self.vae).__name__](self, chunks, frames)

    def carrying(self, states: dict[int, State], forward: Callable[..., Any]) -> AbstractContextManager[Any]:
        """Route the network's calls to `forward(own_forward, state, ...)`, with a state for each tile."""
        own, tiles = self.network.forward, itertools.count()
        return patched(
            self.network,
            forward=lambda *args, **kwargs: forward(own, states[next(tiles)], *args, **kwargs),
        )


def _windows(chunks: Iterable[Tensor], first: int, later: int, overlap: int = 0) -> Iterator[Tensor]:
    """Cut a video anew, into `first` frames and then `later` at a time, each with `overlap` more."""
    waiting, hop = None, first
    for chunk in chunks:
        waiting = chunk if waiting is None else torch.cat([waiting, chunk], dim=2)
        while waiting.shape[2] >= hop + overlap:
            yield waiting[:, :, : hop + overlap]
            waiting, hop = waiting[:, :, hop:], later
    while waiting is not None and waiting.shape[2]:
        yield waiting[:, :, : hop + overlap]
        waiting, hop = waiting[:, :, hop:], later


def _wan(half: Half, chunks: Iterable[Tensor], frames: int) -> Iterator[Tensor]:
    """Carry the caches of the causal convolutions from frame 0 over steps of 4 frames, or of 1 latent."""

    def forward(own: Any, state: State, clip: Tensor, feat_cache: list[Any], **kwargs: Any) -> Tensor:
        if not half.encodes:
            kwargs["first_chunk"] = not state
        return own(clip.transpose(0, 2), feat_cache=state.setdefault("cache", feat_cache), **kwargs)

    states: dict[int, State] = defaultdict(dict)
    for window in _windows(chunks, 1, 4 if half.encodes else 1):
        with half.carrying(states, forward):
            # The library would split the first frame off, so the frames pass through it as a batch.
            result = half.whole(window.transpose(0, 2))
        yield result


def _cogvideox(half: Half, chunks: Iterable[Tensor], frames: int) -> Iterator[Tensor]:
    """Carry the caches over the library's own steps, since its group norms span one step each."""

    def forward(own: Any, state: State, clip: Tensor, conv_cache: None) -> tuple[Tensor, None]:
        result, state["cache"] = own(clip, conv_cache=state.get("cache"))
        return result, None

    step = half.vae.num_sample_frames_batch_size if half.encodes else half.vae.num_latent_frames_batch_size
    states: dict[int, State] = defaultdict(dict)
    for window in _windows(chunks, step + frames % step, step):
        with half.carrying(states, forward):
            result = half.whole(window)
        yield result


def _hunyuan(half: Half, chunks: Iterable[Tensor], frames: int) -> Iterator[Tensor]:
    """Blend the same overlapping windows into which the library cuts a long video."""
    vae = half.vae
    in_frames = vae.tile_sample_min_num_frames, vae.tile_sample_stride_num_frames
    in_latents = tuple(count // vae.temporal_compression_ratio for count in in_frames)
    (length, hop), (result_length, result_hop) = (in_frames, in_latents)[:: 1 if half.encodes else -1]
    previous = None
    for window in _windows(chunks, hop, hop, overlap=length + 1 - hop):
        if previous is not None and window.shape[2] == 1:
            return
        with patched(vae, use_framewise_encoding=False, use_framewise_decoding=False):
            result = half.whole(window)
        if previous is not None:
            result = vae.blend_t(previous, result[:, :, 1:], result_length - result_hop)
        yield result[:, :, : result_hop + (previous is None)]
        previous = result


def _ltx(half: Half, chunks: Iterable[Tensor], frames: int) -> Iterator[Tensor]:
    """Let each block keep the few frames that it needs, and then empty the blocks one after another.

    The whole decoder looks hundreds of frames to both sides, too far for overlapping windows of the video.
    """
    vae, blocks = half.vae, stages_of(half.network)

    def forward(ended: int, own: Any, state: State, clip: Tensor, *args: Any) -> Tensor:
        if not state:
            state["stages"] = [Stage(block) for block in blocks]
        places = itertools.count()

        def run(stage: Stage, *inputs: Any) -> Tensor:
            if (place := next(places)) < ended:
                return stage.latest
            return stage.finish(*inputs) if place == ended else stage.push(*inputs)

        with ExitStack() as patches:
            for block, stage in zip(blocks, state["stages"], strict=True):
                patches.enter_context(patched(block, forward=partial(run, stage)))
            try:
                return own(clip, *args)
            except Waiting:  # The library's tiling still wants a result of the right sides.
                ratio = vae.spatial_compression_ratio
                sides = (side // ratio if half.encodes else side * ratio for side in clip.shape[3:])
                return clip.new_zeros(1, 2, 0, *sides)

    states: dict[int, State] = defaultdict(dict)
    remaining, ended = iter(chunks), -1
    chunk = next(remaining)
    while ended < len(blocks):
        with half.carrying(states, partial(forward, ended)):
            result = half.whole(chunk)
        if result.shape[2]:
            yield result
        if (following := next(remaining, None)) is None:  # From here on the input only sets the tiles.
            following, ended = chunk[:, :, :1], ended + 1
        chunk = following


_METHODS = {
    "AutoencoderKLWan": _wan,
    "AutoencoderKLCogVideoX": _cogvideox,
    "AutoencoderKLHunyuanVideo": _hunyuan,
    "AutoencoderKLLTXVideo": _ltx,
}
