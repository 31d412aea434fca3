"""Tone-maps high dynamic range (HDR) video to ordinary 8-bit RGB. It would look washed out otherwise.

HDR video encodes brightness with one of two transfer functions, PQ or HLG. Both follow ITU-R BT.2100, and the
reference white follows BT.2408. Brightness is measured in nits (cd/m²).
"""

import numpy as np
from av.video.reformatter import ColorTrc

TRANSFERS: dict[int, str] = {ColorTrc.SMPTE2084: "PQ", ColorTrc.ARIB_STD_B67: "HLG"}
WHITE_NITS = 203
HLG_PEAK_NITS = 1000
KNEE = 0.6  # Light up to this share of white is kept as it is.
GAMMA = 2.4  # An ordinary display's light is its signal to this power.
# BT.2020 defines the red, green and blue of HDR video, and BT.709 those of ordinary video.
BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def tone_map(picture: np.ndarray, transfer: str) -> np.ndarray:
    """Convert uint16 BT.2020 RGB (H, W, 3) to uint8 BT.709. `transfer` is "PQ" or "HLG"."""
    signal = picture.astype(np.float32) / 65535
    nits = _pq_nits(signal) if transfer == "PQ" else _hlg_nits(signal)
    # This avoids `@`, because BLAS threads do not survive the fork of a loader worker.
    light = np.einsum("hwc,dc->hwd", nits / WHITE_NITS, BT2020_TO_BT709).clip(min=0)
    # Highlights approach white and never reach it. One factor for all channels keeps the hue.
    peak = light.max(axis=-1, keepdims=True).clip(min=KNEE)
    excess = (peak - KNEE) / (1 - KNEE)
    light *= (KNEE + (1 - KNEE) * excess / (1 + excess)) / peak
    return np.rint(255 * light ** (1 / GAMMA)).astype(np.uint8)


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    """Convert a PQ (perceptual quantizer) signal in [0, 1] to nits. The constants are BT.2100's."""
    root = signal ** (32 / 2523)
    return 10000 * ((root - 107 / 128).clip(min=0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)


def _hlg_nits(signal: np.ndarray) -> np.ndarray:
    """Convert an HLG (hybrid log-gamma) signal in [0, 1] to nits, on a display of `HLG_PEAK_NITS`."""
    # The constants are BT.2100's.
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    return HLG_PEAK_NITS * (scene * BT2020_LUMINANCE).sum(axis=-1, keepdims=True) ** 0.2 * scene
