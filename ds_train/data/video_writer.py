"""Writes frames as H.264."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from torch import Tensor

SUFFIXES = (".mp4", ".mkv", ".mov")
BT709 = 1  # As a stream's tags number it.
TICK = Fraction(1, 120_000)  # A whole number of these makes a frame at every customary rate.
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
    """Frames are uint8 RGB (H, W, 3), and only a few are in memory at a time.

    `times` has the second at which each appears, and then the end. `options` are the encoder's.
    """
    scaler, rate = VideoReformatter(), max(Fraction(fps).limit_denominator(1001), Fraction(1, 1001))
    ticks = None if times is None else _rising(np.rint(times / float(TICK)).astype(np.int64))
    with av.open(str(path.absolute()), "w") as container:
        container.metadata.update({"comment": comment} if comment else {})
        # With B-frames, an MP4 file would lose how long the last frame of an uneven video lasts.
        settings = {**DEFAULT_OPTIONS, **({} if times is None else {"bf": "0"}), **(options or {})}
        stream = container.add_stream("h264", rate=rate, options=settings)
        if ticks is not None:
            stream.time_base = stream.codec_context.time_base = TICK

        def write(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                if ticks is not None:  # Else the last frame would not last as long as it should.
                    shown = np.searchsorted(ticks, packet.pts or 0)
                    packet.duration = int(ticks[shown + 1] - ticks[shown])
                container.mux(packet)

        for number, pixels in enumerate(frames):
            if number == 0:
                stream.height, stream.width = pixels.shape[:2]
                # Browsers play only 4:2:0, but that needs even sides.
                stream.pix_fmt = (
                    "yuv444p" if full_colour or stream.height % 2 or stream.width % 2 else "yuv420p"
                )
                # Players guess what is not tagged from the size, and not all of them alike.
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
                frame.pts, frame.time_base = int(ticks[number]), TICK
            write(frame)
        write(None)


def _rising(ticks: np.ndarray) -> np.ndarray:
    places = np.arange(len(ticks))
    return np.maximum.accumulate(ticks - places) + places
