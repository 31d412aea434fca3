"""Encodes, decodes and reconstructs whole videos a chunk at a time, and measures their latents."""

import itertools
import json
import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ds_train.data import video_writer
from ds_train.data.index import open_recording
from ds_train.data.media.recording import DEFAULT_FPS
from ds_train.data.tensor_files import Layout, TensorFile, blocks, header
from ds_train.data.writing import written
from ds_train.errors import UserError
from ds_train.models.layers.files import convert_each, find_inputs, holds_codes
from ds_train.models.layers.pixels import to_frames, to_signal
from ds_train.models.video_vae.wfvae import SPATIAL_COMPRESSION, WFVAE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Extent:
    """A video before it was padded to a size that the model takes."""

    frames: int
    height: int
    width: int
    fps: float


Encoded = tuple[Extent, Iterator[Tensor]]
"""The chunks are (1, Z, T, H, W)."""


class Codec:
    def __init__(self, model: WFVAE, device: torch.device, short_side: int | None, chunk_frames: int) -> None:
        self.model, self.short_side, self.chunk_frames = model, short_side, chunk_frames
        self.device, self.side = device, getattr(model, "spatial_compression", SPATIAL_COMPRESSION)
        self.frame_step = getattr(model, "frame_step", model.temporal_compression)
        if model.can_chunk:
            model.check_chunk_frames(chunk_frames)
        else:
            log.warning("Only WFVAE with layer norm runs in chunks here, so each video must fit in memory.")

    def run(self, source: Path, destination: Path, suffix: str) -> None:
        """The endings of the two names say what to do. `suffix` is that of the files written to a folder."""
        if destination.suffix.lower() == ".json":
            statistics = self.measure(find_inputs(source))
            with written(destination) as path:
                path.write_text(json.dumps(statistics, indent=2) + "\n", encoding="utf-8")
            log.info("Wrote %s", destination)
        else:
            convert_each(source, destination, self.convert, codes=True, suffix=lambda _: suffix)

    def convert(self, source: Path, destination: Path) -> None:
        extent, chunks = self.read(source) if holds_codes(source) else self.encode(source)
        if holds_codes(destination):
            self.write(destination, extent, chunks)
        else:
            video_writer.write_video(destination, self.decode(extent, chunks), extent.fps)

    def latent_shape(self, extent: Extent) -> tuple[int, ...]:
        """(T, Z, H, W): with time first, a file can be written and read a chunk at a time."""
        sides = (math.ceil(side / self.side) for side in (extent.height, extent.width))
        return (
            1
            + math.ceil((extent.frames - 1) / self.frame_step)
            * self.frame_step
            // self.model.temporal_compression,
            self.model.latent_dim,
            *sides,
        )

    def encode(self, path: Path) -> Encoded:
        """The posterior's mean. The last frame, row and column are repeated up to a size that fits."""
        video = open_recording(path)
        size = video.info.size_for(self.short_side)
        extent = Extent(video.info.frames, *size, video.info.fps or DEFAULT_FPS)
        clips = self._clips(video.stream(size), extent)
        if not self.model.can_chunk:
            return extent, iter([self.model.encode(next(clips)).mean])
        return extent, (posterior.mean for posterior in self.model.encode_chunks(clips))

    def _clips(self, frames: Iterator[np.ndarray], extent: Extent) -> Iterator[Tensor]:
        first = 1  # The first chunk has frame 0 on top.
        while chunk := list(
            itertools.islice(frames, first + self.chunk_frames if self.model.can_chunk else None)
        ):
            late = (first - len(chunk)) % self.frame_step
            padding = 0, -extent.width % self.side, 0, -extent.height % self.side, 0, late
            yield F.pad(
                to_signal(torch.from_numpy(np.stack(chunk))[None].to(self.device)), padding, mode="replicate"
            )
            first = 0

    def decode(self, extent: Extent, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        whole = not self.model.can_chunk
        clips = (
            [self.model.decode(torch.cat(list(chunks), dim=2))] if whole else self.model.decode_chunks(chunks)
        )
        frames = (
            frame for clip in clips for frame in to_frames(clip)[0, :, : extent.height, : extent.width].cpu()
        )
        return itertools.islice(frames, extent.frames)

    def write(self, path: Path, extent: Extent, chunks: Iterable[Tensor]) -> None:
        layout = Layout(self.latent_shape(extent), torch.float32)
        with path.open("wb") as file:
            file.write(
                header({"latent": layout}, {name: str(value) for name, value in asdict(extent).items()})
            )
            for chunk in chunks:
                file.writelines(blocks(chunk[0].transpose(0, 1)))

    def read(self, path: Path) -> Encoded:
        file, step = TensorFile(path), self.model.temporal_compression
        shape = file.layouts["latent"].shape if "latent" in file.layouts else ()
        if len(shape) != 4 or shape[1] != self.model.latent_dim or 0 in shape:
            raise UserError(
                f'{path} must hold a tensor "latent" of shape (T, {self.model.latent_dim}, H, W).'
            )
        # Latents from elsewhere have no metadata, and decode to their full size.
        full = {
            "frames": 1 + (shape[0] - 1) * step,
            "height": shape[2] * self.side,
            "width": shape[3] * self.side,
        }
        try:
            sizes = {name: min(size, int(file.metadata.get(name, size))) for name, size in full.items()}
            extent = Extent(**sizes, fps=float(file.metadata.get("fps", DEFAULT_FPS)))
        except ValueError as error:
            raise UserError(f"{path}: its metadata holds something other than a number ({error}).") from None
        rows = range(shape[0])
        count = max(1, self.chunk_frames // step)
        parts = (file.read("latent", rows[first : first + count]) for first in rows[::count])
        return extent, (part.transpose(0, 1)[None].to(self.device, torch.float32) for part in parts)

    def measure(self, videos: Iterable[Path]) -> dict[str, list[float]]:
        """The values that give (z - shift) * scale mean 0 and deviation 1 in each channel."""
        count, sums = 0, torch.zeros(2, self.model.latent_dim, dtype=torch.float64, device=self.device)
        for video in videos:
            log.info("Encoding %s", video)
            for chunk in self.encode(video)[1]:
                values = chunk[0].flatten(1).double()
                count += values.shape[1]
                sums += torch.stack([values.sum(dim=1), values.square().sum(dim=1)])
        mean, squares = sums / count
        return {"shift": mean.tolist(), "scale": (squares - mean.square()).clamp(min=1e-24).rsqrt().tolist()}
