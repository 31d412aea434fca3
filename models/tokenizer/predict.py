"""Implements `ds-train predict` for the tokenizer: videos to token files and back, a few clips at a time."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ds_train.data.framing import Framing
from ds_train.data.index import open_recording
from ds_train.data.media.recording import DEFAULT_FPS, check_limits
from ds_train.data.video_writer import write_video
from ds_train.errors import Unreadable
from ds_train.models.common.pixels import to_frames, to_model_input
from ds_train.models.common.predict_io import is_latent_file, write_latent_file
from ds_train.models.common.timestamps import frame_timestamps
from ds_train.models.tokenizer.network import FSQTokenizer
from ds_train.storage.tensor_files import Layout, TensorFile

TOKENS_PER_CALL = 2**15
"""Clips are batched up to this many tokens for each call of the model. A batch has at least one clip."""


@dataclass(frozen=True)
class Tokens:
    """A video's token ids, whose batches are computed or read only as they are consumed."""

    shape: tuple[int, ...]
    """The numbers of frames, and of rows and columns of patches."""
    fps: float
    window: int
    """How many frames form one clip. Longer clips than in training would be out of the model's range."""
    batches: Iterator[Tensor]
    """The ids as batches of clips (B, T, rows, columns), in the order of time."""
    times: np.ndarray | None
    """The second at which each frame appears, and then the video's end. None at a constant frame rate."""


@dataclass(frozen=True)
class Codec:
    """Converts between video files and token files. It uses every `stride`-th frame, in clips of `window`."""

    model: FSQTokenizer
    device: torch.device
    framing: Framing
    window: int
    stride: int
    assume_bt709: bool

    def convert(self, source: Path, destination: Path) -> None:
        """Read a video or a token file, and write either kind. The extensions say which."""
        tokens = self.read(source) if is_latent_file(source) else self.encode(source)
        if is_latent_file(destination):
            self.write(destination, tokens)
        else:
            clips = (to_frames(self.model.decode(ids), channel_axis=2) for ids in tokens.batches)
            frames = (frame for clip in clips for frame in clip.flatten(0, 1).cpu())
            write_video(destination, frames, tokens.fps, times=tokens.times)

    def encode(self, path: Path) -> Tokens:
        recording = open_recording(path, assume_bt709=self.assume_bt709)
        numbers = range(0, recording.info.frames, self.stride)
        shape = len(numbers), *(side // self.model.patch_size for side in self.framing.size)
        frames = self.framing.stream(recording, numbers)

        def encode_batch(rows: range, length: int) -> Tensor:
            clips = torch.stack(list(itertools.islice(frames, len(rows)))).unflatten(0, (-1, length))
            return self.model.encode(to_model_input(clips.to(self.device), channel_axis=2))

        batches = itertools.starmap(encode_batch, _plan_batches(shape, self.window))
        fps = (recording.info.fps or DEFAULT_FPS) / self.stride
        return Tokens(shape, fps, self.window, batches, frame_timestamps(recording, numbers, self.stride))

    def write(self, path: Path, tokens: Tokens) -> None:
        """Write the ids to a safetensors file, a batch at a time."""
        layout, parts = Layout(tokens.shape, torch.int32), (ids.int() for ids in tokens.batches)
        metadata = {"fps": tokens.fps, "num_frames": tokens.window, "vocabulary": self.model.vocabulary}
        write_latent_file(path, "tokens", layout, parts, tokens.times, **metadata)

    def read(self, path: Path) -> Tokens:
        """Open and check a token file. Its metadata is optional, so other programs' files work too."""
        file, vocabulary = TensorFile(path), self.model.vocabulary
        layout = file.layouts.get("tokens")
        if not layout or len(layout.shape) != 3 or not layout.elements or layout.dtype.is_floating_point:
            raise Unreadable(path, 'must hold an integer tensor "tokens" of shape (frames, rows, columns)')
        check_limits(path, layout.shape[0], *(side * self.model.patch_size for side in layout.shape[:0:-1]))
        if (stored := file.metadata.get("vocabulary", str(vocabulary))) != str(vocabulary):
            raise Unreadable(path, f"is from a tokenizer with {stored} ids, and this one has {vocabulary}")
        try:
            fps = float(file.metadata.get("fps", DEFAULT_FPS))
            window = int(file.metadata.get("num_frames", self.window))
        except ValueError:
            fps = window = 0
        if not (0 < fps < math.inf and window > 0):
            raise Unreadable(path, "has an fps or num_frames in its metadata that is no number above 0")

        def read_batch(rows: range, length: int) -> Tensor:
            ids = file.read("tokens", rows).long()
            if len(invalid := ids[(ids < 0) | (ids >= vocabulary)]):
                reason = f"holds the id {int(invalid[0])}, and this model has 0 to {vocabulary - 1}"
                raise Unreadable(path, reason)
            return ids.unflatten(0, (-1, length)).to(self.device)

        batches = itertools.starmap(read_batch, _plan_batches(layout.shape, window))
        return Tokens(layout.shape, fps, window, batches, _read_times(file, layout.shape[0]))


def _read_times(file: TensorFile, frames: int) -> np.ndarray | None:
    """Return a token file's frame times, counted from 0, or None if it has none."""
    if (layout := file.layouts.get("times")) is None:
        return None
    if layout.shape == (frames + 1,) and layout.dtype.is_floating_point:
        times = file.read("times").double().numpy()
        if np.isfinite(times).all() and (np.diff(times) >= 0).all():
            return times - times[0]
    raise Unreadable(
        file.path, f'has a tensor "times" that is not {frames + 1} rising seconds: one a frame, and the end'
    )


def _plan_batches(shape: tuple[int, ...], window: int) -> Iterator[tuple[range, int]]:
    """Yield each batch's range of frames, and the length of its clips. The last clip may be shorter."""
    frames = range(shape[0])
    step = window * max(1, TOKENS_PER_CALL // (window * math.prod(shape[1:])))
    whole = frames[: len(frames) // window * window]  # These frames fill whole clips.
    yield from ((whole[first : first + step], window) for first in whole[::step])
    if rest := frames[len(whole) :]:
        yield rest, len(rest)
