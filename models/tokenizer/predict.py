"""Turns whole videos into token files and back, a few clips at a time."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ds_train.data.framing import Framing, Resize, Sides
from ds_train.data.index import open_recording
from ds_train.data.media.recording import DEFAULT_FPS, check_limits
from ds_train.data.video_writer import write_video
from ds_train.errors import Unreadable
from ds_train.models.common.pixels import to_frames, to_model_input
from ds_train.models.common.predict_io import holds_codes
from ds_train.models.common.shown_times import shown_times
from ds_train.models.tokenizer.network import FSQTokenizer
from ds_train.storage.tensor_files import Layout, TensorFile, blocks, header

TOKENS_PER_CALL = 2**15


@dataclass(frozen=True)
class Tokens:
    shape: tuple[int, ...]
    """Frames, rows and columns."""
    fps: float
    window: int
    """The frames that were encoded as one clip. Longer clips than in training would be out of its range."""
    batches: Iterator[Tensor]
    """(B, T, rows, columns), in the order of time."""
    times: np.ndarray | None
    """For a variable frame rate, the second at which each frame appears, and then the end."""


class Codec:
    def __init__(
        self, model: FSQTokenizer, size: Sides, resize: Resize, window: int, stride: int, assume_bt709: bool
    ) -> None:
        self.assume_bt709 = assume_bt709
        self.model, self.framing, self.window, self.stride = model, Framing.of(size, resize), window, stride
        self.device = next(model.parameters()).device
        model.check_size(*self.framing.size)

    def convert(self, source: Path, destination: Path) -> None:
        tokens = self.read(source) if holds_codes(source) else self.encode(source)
        if holds_codes(destination):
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

        def encoded(rows: range, length: int) -> Tensor:
            clips = torch.stack(list(itertools.islice(frames, len(rows)))).unflatten(0, (-1, length))
            return self.model.encode(to_model_input(clips.to(self.device), channel_axis=2))

        batches = itertools.starmap(encoded, _batches(shape, self.window))
        fps = (recording.info.fps or DEFAULT_FPS) / self.stride
        return Tokens(shape, fps, self.window, batches, shown_times(recording, numbers, self.stride))

    def write(self, path: Path, tokens: Tokens) -> None:
        about = {"fps": tokens.fps, "num_frames": tokens.window, "vocabulary": self.model.vocabulary}
        timing = {} if tokens.times is None else {"times": torch.from_numpy(tokens.times).double()}
        layouts = {name: Layout.of(tensor) for name, tensor in timing.items()}
        layouts["tokens"] = Layout(tokens.shape, torch.int32)
        with path.open("wb") as file:
            file.write(header(layouts, {key: str(value) for key, value in about.items()}))
            for tensor in timing.values():  # The wider type comes first.
                file.writelines(blocks(tensor))
            for ids in tokens.batches:
                file.writelines(blocks(ids.int()))

    def read(self, path: Path) -> Tokens:
        """Tokens from elsewhere need no metadata."""
        file, vocabulary = TensorFile(path), self.model.vocabulary
        layout = file.layouts.get("tokens")
        if not layout or len(layout.shape) != 3 or not layout.elements or layout.dtype.is_floating_point:
            raise Unreadable(path, 'must hold an integer tensor "tokens" of shape (frames, rows, columns)')
        check_limits(path, layout.shape[0], *(side * self.model.patch_size for side in layout.shape[:0:-1]))
        if (written := file.metadata.get("vocabulary", str(vocabulary))) != str(vocabulary):
            raise Unreadable(path, f"is from a tokenizer with {written} ids, and this one has {vocabulary}")
        try:
            fps, window = (
                float(file.metadata.get("fps", DEFAULT_FPS)),
                int(file.metadata.get("num_frames", self.window)),
            )
        except ValueError:
            fps = window = 0
        if not (0 < fps < math.inf and window > 0):
            raise Unreadable(path, "has an fps or num_frames in its metadata that is no number above 0")

        def checked(rows: range, length: int) -> Tensor:
            ids = file.read("tokens", rows).long()
            if len(wrong := ids[(ids < 0) | (ids >= vocabulary)]):
                raise Unreadable(
                    path, f"holds the id {int(wrong[0])}, and this model has 0 to {vocabulary - 1}"
                )
            return ids.unflatten(0, (-1, length)).to(self.device)

        batches = itertools.starmap(checked, _batches(layout.shape, window))
        return Tokens(layout.shape, fps, window, batches, _read_times(file, layout.shape[0]))


def _read_times(file: TensorFile, frames: int) -> np.ndarray | None:
    if (layout := file.layouts.get("times")) is None:
        return None
    if layout.shape == (frames + 1,) and layout.dtype.is_floating_point:
        times = file.read("times").double().numpy()
        if np.isfinite(times).all() and (np.diff(times) >= 0).all():
            return times - times[0]
    raise Unreadable(
        file.path, f'has a tensor "times" that is not {frames + 1} rising seconds: one a frame, and the end'
    )


def _batches(shape: tuple[int, ...], window: int) -> Iterator[tuple[range, int]]:
    """The frames of each batch, and the length of its clips. The last clip may be shorter."""
    frames, step = range(shape[0]), window * max(1, TOKENS_PER_CALL // (window * math.prod(shape[1:])))
    whole = frames[: len(frames) // window * window]
    yield from ((whole[first : first + step], window) for first in whole[::step])
    if rest := frames[len(whole) :]:
        yield rest, len(rest)
