"""Feature files, with a row for each snippet of a video."""

import math
import pickle
import re
import warnings
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ds_train.data.media.recording import os_errors_explained
from ds_train.errors import Unreadable, UserError
from ds_train.models.detection.data.cutting import Clock, Track
from ds_train.models.detection.data.names import FEATURE_SUFFIXES
from ds_train.models.detection.data.text import read_text
from ds_train.models.detection.networks.layers import sampled, stretched

MAX_BYTES = 8 << 30
INDEX_HEADINGS = ("", "Unnamed: 0")
ResizeTool = Literal["interpolate", "torchvision_align"]


def find_features(root: Path, suffixes: Sequence[str] = FEATURE_SUFFIXES) -> list[str]:
    """Their names below the folder."""
    if not root.is_dir():
        raise UserError(
            f"{root} {'is no folder' if root.exists() else 'does not exist'}. Name a folder of feature files."
        )
    names = (path.relative_to(root) for path in root.rglob("[!.]*") if path.suffix.lower() in suffixes)
    return sorted(map(str, names))


def read_features(paths: Sequence[Path]) -> Tensor:
    """(T, C). Several files are stretched to the longest, and joined by channel."""
    parts = [_read(path) for path in paths]
    rows = max(map(len, parts))
    return torch.cat([stretched(part.T, rows).T for part in parts], dim=1) if parts[1:] else parts[0]


def _read(path: Path) -> Tensor:
    try:
        with os_errors_explained(path):
            if path.stat().st_size > MAX_BYTES:
                raise Unreadable(path, "is larger than 8 GiB, which is the limit")
            content = _load(path)
        if not isinstance(content, Tensor):
            content = torch.from_numpy(content.astype(np.float32, copy=False, casting="same_kind"))
    except (
        AttributeError,
        EOFError,
        RuntimeError,
        TypeError,
        ValueError,
        pickle.UnpicklingError,
        zipfile.BadZipFile,
        zlib.error,
    ):
        raise Unreadable(path, "is damaged, or holds something else than an array of numbers") from None
    if content.ndim != 2 or not content.numel():
        raise Unreadable(path, f"has the shape {tuple(content.shape)}, and features need (steps, channels)")
    if not (features := content.detach().float()).isfinite().all():
        raise Unreadable(path, "holds values that are not finite")
    return features


def _load(path: Path) -> Any:
    match path.suffix.lower():
        case ".npy":
            return np.load(path)
        case ".npz":
            with np.load(path) as arrays:
                return _chosen(path, arrays)
        case ".pt":
            with warnings.catch_warnings(action="ignore"):
                content = torch.load(path, map_location="cpu", weights_only=True)
            return _chosen(path, content) if isinstance(content, Mapping) else content
        case ".csv":
            return _read_csv(path)
        case ".pkl":
            raise Unreadable(
                path, "is a pickle, which could run code. If you trust it, save it again with numpy.save"
            )
    raise Unreadable(path, "is no feature file. Those end in .npy, .npz, .pt or .csv")


def _chosen(path: Path, arrays: Mapping[str, Any]) -> Any:
    if "feats" not in arrays and len(arrays) != 1:
        raise Unreadable(path, f"has no array called feats, among {list(arrays)[:10]}")
    return arrays["feats" if "feats" in arrays else next(iter(arrays))]


def _read_csv(path: Path) -> np.ndarray:
    numbered = [(n, line.rstrip(",;|\t ")) for n, line in enumerate(read_text(path).split("\n"), 1)]
    numbered = [(n, line) for n, line in numbered if line.strip(',;|\t "')]
    last = numbered[-1][1] if numbered else ""
    separator = next((each for each in ('","', ";", "\t", "|", ",") if each in last), None)

    def cells(line: str) -> list[str]:
        line = line.replace(separator, ";") if separator else ";".join(line.split())
        return line.replace(",", ".").replace('"', "").split(";")

    def is_header(row: list[str]) -> bool:
        """pandas numbers the columns of a bare array."""
        names = [cell.strip() for cell in row[row[0].strip() in INDEX_HEADINGS :]]
        counted = len(names) > 1 and names == list(map(str, range(len(names))))
        return counted or not any(re.fullmatch(r"[-+.\d]+([eE][-+]?\d+)?", each) for each in names)

    rows = [(number, cells(line)) for number, line in numbered]
    first = next((place for place, (_, row) in enumerate(rows) if not is_header(row)), len(rows))
    has_index = first > 0 and rows[first - 1][1][0].strip() in INDEX_HEADINGS
    values: list[np.ndarray] = []
    for number, row in rows[first:]:
        try:
            values.append(
                np.array(row[has_index:], dtype=np.float64).reshape(len(values[0]) if values else -1)
            )
        except ValueError:
            raise Unreadable(path, f"has a line, {number}, that is not a full row of numbers") from None
    return np.array(values)


def resized(features: Tensor, length: int, tool: ResizeTool) -> Tensor:
    if tool == "interpolate":
        return stretched(features.T, length).T
    # The original runs RoIAlign on half-precision values and bounds, and released weights are used to that.
    width = float(np.float16(min(len(features), 65504))) / length
    samples = math.ceil(width)
    places = (torch.arange(length * samples, dtype=torch.float64) + 0.5) / samples * width - 0.5
    return sampled(features.T.half().float(), places).unflatten(1, (length, samples)).mean(dim=2).T


@dataclass(frozen=True)
class FeatureSteps:
    """How the rows of a file become steps."""

    feature_stride: float
    sample_stride: int
    offset_frames: float
    resize_length: int | None
    resize_tool: ResizeTool
    pad_length: int | None

    def frames(self, rows: int) -> float:
        """How long a video is, as far as its features tell."""
        return max(rows * self.feature_stride, (rows - 1) * self.feature_stride + 2 * self.offset_frames)

    def count(self, duration: float, fps: float) -> int:
        return max(1, math.ceil(duration * fps / self.feature_stride / self.sample_stride - 1e-6))

    def clock(self, duration: float, fps: float) -> Clock:
        if self.resize_length:
            return Clock(0, duration / self.resize_length)
        return Clock(self.offset_frames / fps, self.feature_stride * self.sample_stride / fps)

    def track(self, video: str, features: Tensor, duration: float, fps: float) -> Track:
        features, clock = features[:: self.sample_stride], self.clock(duration, fps)
        if self.resize_length:
            features = resized(features, self.resize_length, self.resize_tool)
        if self.pad_length and (zoom := len(features) / self.pad_length) > 1:
            features, clock = (
                stretched(features.T, self.pad_length).T,
                Clock(clock.origin * zoom, clock.step * zoom),
            )

        def read(span: range, length: int) -> Tensor:
            return F.pad(features[span.start : span.stop], (0, 0, 0, length - len(span)))

        return Track(video, duration, clock, len(features), read)
