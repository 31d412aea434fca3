"""Writes frames as H.264."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from torch import Tensor

SUFFIXES = (".mp4", ".mkv", ".mov")
BT709 = 1  # As a stream's tags number it.


def write_video(path: Path, frames: Iterable[Tensor], fps: float) -> None:
    """Frames are uint8 RGB (H, W, 3), and only a few are in memory at a time."""
    scaler = VideoReformatter()
    with av.open(str(path.absolute()), "w") as container:
        stream = container.add_stream(
            "h264", rate=Fraction(fps).limit_denominator(1001), options={"crf": "12"}
        )
        for number, pixels in enumerate(frames):
            if number == 0:
                stream.height, stream.width = pixels.shape[:2]
                # Browsers play only 4:2:0, but that needs even sides.
                stream.pix_fmt = "yuv444p" if stream.height % 2 or stream.width % 2 else "yuv420p"
                stream.codec_context.colorspace, stream.codec_context.color_range = BT709, ColorRange.MPEG
            frame = av.VideoFrame.from_ndarray(pixels.cpu().contiguous().numpy(), format="rgb24")
            frame = scaler.reformat(
                frame,
                format=stream.pix_fmt,
                threads=1,
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
