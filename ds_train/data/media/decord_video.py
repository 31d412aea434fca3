"""Reads videos with decord instead of PyAV, for `backend="decord"`.

Our own index still says which frames there are, and decord only decodes them.
"""

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from ds_train.data.media.recording import Recording, Size, resized
from ds_train.data.media.video import Video
from ds_train.errors import Unreadable, UserError

ROW_ALIGNMENT = 32  # decord fails on a resized frame whose rows FFmpeg has padded.


def require_decord() -> None:
    """Raise `UserError` if decord is not installed."""
    if importlib.util.find_spec("decord") is None:
        raise UserError(
            "The decord backend needs decord, which runs on x86-64 only. "
            'In ds-train\'s folder, run: pip install ".[decord]"'
        )


def decord_limitation(video: Video) -> str | None:
    """Return why decord would not give what a player shows, or None if the index knows no reason.

    A video that has such a reason is read by PyAV instead.
    """
    reasons = {
        "is HD that names no colour matrix": video.is_untagged_hd and video.assume_bt709,
        "is HDR": video.transfer,
        "is interlaced": video.is_interlaced,
        "is cropped by its container": any(video.crop),
        "is mirrored": (video.transposed + len(video.flipped_axes)) % 2,
        "may have transparent pixels": video.has_alpha,
    }
    found = [reason for reason, applies in reasons.items() if applies]
    found += [warning.partition(". ")[0] for warning in video.warnings]
    return found[0] if found else None


@dataclass(frozen=True)
class DecordVideo(Recording):
    """An indexed `Video` whose frames are decoded by decord."""

    video: Video

    @classmethod
    def examine(cls, path: Path) -> Self:
        return cls.of(Video.examine(path))

    @classmethod
    def of(cls, video: Video) -> Self:
        return cls(video.path, video.info, video)

    def times(self) -> np.ndarray:
        return self.video.times()

    def pictures(self, wanted: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        for picture in self.decode(wanted, height=size[0], width=size[1] + -size[1] % ROW_ALIGNMENT):
            yield resized(Image.fromarray(picture), size)

    def decode(self, wanted: Sequence[int], **size: Any) -> np.ndarray:
        """Return these frames as uint8 (T, H, W, 3). `size` may give decord a `height` and a `width`.

        Each call opens a new reader, because an open one grows without bound and does not survive a fork.
        """
        import decord  # Importing it before CUDA starts can crash the process.

        try:
            reader = decord.VideoReader(str(self.path.absolute()), num_threads=1, fault_tol=0, **size)
            if len(reader) != self.info.frames:
                raise Unreadable(self.path, f"has {self.info.frames} frames, but decord counts {len(reader)}")
            return reader.get_batch(list(wanted)).asnumpy()
        except (decord.DECORDError, decord.DECORDLimitReachedError, RuntimeError, UnicodeError):
            raise Unreadable(self.path, "cannot be read by decord") from None
