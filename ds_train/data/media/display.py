"""Turns a decoded frame into the picture that a player shows.

That means cropping it, converting it to RGB, putting black behind transparent pixels, resizing it,
tone-mapping high dynamic range (HDR), and turning it upright.

Most videos store brightness and colour (YUV), which a colour matrix such as BT.709 converts to RGB.
"""

from dataclasses import dataclass, field

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

from ds_train.data.media import hdr
from ds_train.data.media.containers import Crop
from ds_train.data.media.recording import Size, VideoInfo, letterboxed

UNTAGGED = 2  # A frame has this colour space if its file names none.
# Without the last two flags, FFmpeg halves the horizontal colour resolution and darkens the picture by one
# level.
RESIZE_FLAGS = Interpolation.BILINEAR | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND


@dataclass(frozen=True)
class FrameConverter:
    """The conversion of one video's frames to pictures."""

    info: VideoInfo
    crop: Crop
    """The margins that the container asks players to hide."""
    transposed: bool
    flipped_axes: list[int]
    """Transposing and then flipping these axes turns a frame upright."""
    transfer: str | None
    """The transfer function of an HDR video, or None for an ordinary video."""
    assume_bt709: bool
    """Whether HD frames that name no colour matrix are read as BT.709."""
    ignore_alpha: bool
    """Whether the pixels' fourth channel is only padding."""
    # PyAV's shared reformatter may have threads, which do not survive a fork, so a loader worker would hang.
    # `converter` converts colours and `scaler` resizes, since a reformatter keeps the setup of its last call.
    converter: VideoReformatter = field(default_factory=VideoReformatter)
    scaler: VideoReformatter = field(default_factory=VideoReformatter)

    def picture(self, frame: av.VideoFrame, frame_size: Size, size: Size) -> np.ndarray:
        """Convert a frame to uint8 RGB (H, W, 3) of `size`. `frame_size` is the frame's `shown_size`.

        A frame with the aspect ratio of the video's first frame fills `size`. Any other gets black bars.
        """
        fitted_size = self.info.fitted(frame_size, size)
        height, width = fitted_size[::-1] if self.transposed else fitted_size
        matrix = Colorspace.ITU709 if self.assume_bt709 and is_untagged_hd(frame) else None
        rgb_format = "rgb48le" if self.transfer else "rgb24"
        transparent = has_alpha(frame) and not self.ignore_alpha
        if transparent or any(self.crop):
            # This comes before resizing, which would mix hidden pixels into visible ones.
            visible = self._visible_rgb(frame, matrix, transparent)
            frame, matrix = av.VideoFrame.from_ndarray(visible, rgb_format), None
        picture = self.scaler.reformat(
            frame,
            width,
            height,
            rgb_format,
            src_colorspace=matrix,
            interpolation=None if (frame.width, frame.height) == (width, height) else RESIZE_FLAGS,
            threads=1,
        ).to_ndarray()
        picture = hdr.tone_map(picture, self.transfer) if self.transfer else picture
        picture = np.flip(picture.swapaxes(0, 1) if self.transposed else picture, tuple(self.flipped_axes))
        return letterboxed(picture, size)

    def _visible_rgb(self, frame: av.VideoFrame, matrix: Colorspace | None, transparent: bool) -> np.ndarray:
        """Return the RGB pixels inside the crop, with black behind them if they are `transparent`."""
        rgb, rgba = ("rgb48le", "rgba64le") if self.transfer else ("rgb24", "rgba")
        pixels: np.ndarray = self.converter.reformat(
            frame, format=rgba if transparent else rgb, src_colorspace=matrix, threads=1
        ).to_ndarray()
        pixels = pixels[_crop_slices(frame, self.crop)]
        if transparent:
            opaque = np.iinfo(pixels.dtype.name).max
            weighted = pixels[..., :3].astype(np.uint32) * pixels[..., 3:]
            pixels = ((weighted + opaque // 2) // opaque).astype(pixels.dtype)
        return np.ascontiguousarray(pixels)


def shown_size(frame: av.VideoFrame, crop: Crop, pixel_aspect: float, transposed: bool) -> Size:
    """Return a frame's size (H, W) once it is cropped, upright and has square pixels."""
    rows, columns = _crop_slices(frame, crop)
    height, width = rows.stop - rows.start, max(1, round((columns.stop - columns.start) * pixel_aspect))
    return (width, height) if transposed else (height, width)


def _crop_slices(frame: av.VideoFrame, crop: Crop) -> tuple[slice, slice]:
    """Return the rows and columns to keep. Like players, ignore a crop that would leave nothing."""
    if crop.left + crop.right >= frame.width or crop.top + crop.bottom >= frame.height:
        crop = Crop()
    # Like players, round the corner down to a whole colour sample. `4 // chroma_height(4)` is the number of
    # pixel rows that share one such sample.
    top = crop.top - crop.top % (4 // frame.format.chroma_height(4))
    left = crop.left - crop.left % (4 // frame.format.chroma_width(4))
    height, width = frame.height - crop.top - crop.bottom, frame.width - crop.left - crop.right
    return slice(top, top + height), slice(left, left + width)


def orientation(frame: av.VideoFrame) -> tuple[bool, list[int]]:
    """Return how to turn a frame upright: whether to transpose it, and which axes to flip after that.

    This covers mirroring, which front cameras ask for, as well as rotation.
    """
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, []
    # The matrix moves the pixel (x, y) to (ax + cy, bx + dy).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transposed = abs(b) > abs(a)
    return transposed, [axis for axis, factor in enumerate((b, c) if transposed else (d, a)) if factor < 0]


def is_untagged_hd(frame: av.VideoFrame) -> bool:
    """Tell whether a frame names no colour matrix, and is so large that players assume BT.709."""
    is_yuv = not frame.format.is_rgb and len(frame.format.components) >= 3
    return is_yuv and frame.colorspace == UNTAGGED and (frame.width >= 1280 or frame.height > 576)


def has_alpha(frame: av.VideoFrame) -> bool:
    """Tell whether a frame's format can hold transparent pixels: grey or colour with alpha, or a palette."""
    return frame.format.has_palette or len(frame.format.components) in (2, 4)
