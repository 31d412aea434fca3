"""Writes frames to a video file, as H.264 with the colours of BT.709, the standard for HD video."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from torch import Tensor

SUFFIXES = (".mp4", ".mkv", ".mov")
BT709 = 1  # This is BT.709's code in a stream's colour tags.
TIME_BASE = Fraction(1, 120_000)  # At every usual rate, a frame lasts a whole number of these ticks.
# Left to its fastest code on a CPU with AVX-512, x264 encodes the same frames differently from call to call.
DEFAULT_OPTIONS = {"crf": "12", "x264-params": "cpu-independent=1"}


def write_video(
    path: Path,
    frames: Iterable[Tensor | np.ndarray],
    fps: float,
    *,
    times: np.ndarray | None = None,
    full_colour: bool = False,
    comment: str = "",
    options: Mapping[str, str] | None = None,
) -> None:
    """Encode uint8 RGB frames (H, W, 3) into a video file, holding only a few in memory at a time.

    `times` gives a variable frame rate: it has the second at which each frame appears, and then the second at
    which the video ends. `full_colour` stores colour at full resolution (4:4:4) instead of half (4:2:0).
    `options` go to the x264 encoder, whose "crf" sets the quality: lower is better.
    """
    # Rates such as 29.97 are fractions over 1001.
    scaler, rate = VideoReformatter(), max(Fraction(fps).limit_denominator(1001), Fraction(1, 1001))
    ticks = None if times is None else _make_increasing(np.rint(times / float(TIME_BASE)).astype(np.int64))
    with av.open(str(path.absolute()), "w") as container:
        if comment:
            container.metadata["comment"] = comment
        # With B-frames ("bf"), which are stored out of order, an MP4 file of variable frame rate would lose
        # the duration of its last frame.
        settings = {**DEFAULT_OPTIONS, **({} if times is None else {"bf": "0"}), **(options or {})}
        stream = container.add_stream("h264", rate=rate, options=settings)
        if ticks is not None:
            stream.time_base = stream.codec_context.time_base = TIME_BASE

        def write(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                # Without a duration, the last frame would not last as long as it should.
                if ticks is not None:
                    index = np.searchsorted(ticks, packet.pts or 0)
                    packet.duration = int(ticks[index + 1] - ticks[index])
                container.mux(packet)

        for number, pixels in enumerate(frames):
            if number == 0:
                stream.height, stream.width = pixels.shape[:2]
                # Browsers play only 4:2:0, but that needs even sides.
                has_odd_side = stream.height % 2 or stream.width % 2
                stream.pix_fmt = "yuv444p" if full_colour or has_odd_side else "yuv420p"
                # Players guess missing colour tags from the frame size, and they do not all guess alike.
                context = stream.codec_context
                context.colorspace = context.color_primaries = context.color_trc = BT709
                context.color_range = ColorRange.MPEG
            array = np.ascontiguousarray(pixels.cpu() if isinstance(pixels, Tensor) else pixels)
            frame = scaler.reformat(
                av.VideoFrame.from_ndarray(array, format="rgb24"),
                format=stream.pix_fmt,
                threads=1,
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            if ticks is not None:
                frame.pts, frame.time_base = int(ticks[number]), TIME_BASE
            write(frame)
        write(None)


def _make_increasing(ticks: np.ndarray) -> np.ndarray:
    """Delay timestamps as little as needed to make each greater than the previous timestamp."""
    indices = np.arange(len(ticks))
    return np.maximum.accumulate(ticks - indices) + indices
