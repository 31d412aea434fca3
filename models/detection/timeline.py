"""A picture of a video's detections: a row for each class, and bars as high as their scores."""

import colorsys
import math
import zlib

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ds_train.models.detection.scoring.segments import Segments

WIDTH, LEFT, RIGHT, TOP, BOTTOM = 1200, 200, 30, 44, 34
ROW, BAR, STRIP = 64, 44, 6
MAX_ROWS = 12
FAINT = 0.2
"""A class whose best score is below this share of the video's best gets no row."""
INK, GRID = (32, 32, 32), (222, 222, 222)


def timeline(title: str, span: tuple[float, float], found: Segments, truth: Segments | None = None) -> Tensor:
    """uint8 (H, W, 3). The labelled actions, if given, are dark strips below the bars."""
    start, end = span
    labelled = (
        Segments.of([], [])
        if truth is None
        else truth[(truth.times[:, 1] > start) & (truth.times[:, 0] < end)]
    )
    clear = found[found.scores >= FAINT * found.scores.max(initial=0)]
    ranked = list(dict.fromkeys([*labelled.labels, *clear.labels[(-clear.scores).argsort(kind="stable")]]))
    rows = sorted(ranked[:MAX_ROWS])
    floor = TOP + ROW * max(1, len(rows))
    picture = Image.new("RGB", (WIDTH, floor + BOTTOM), "white")
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(14)

    def across(seconds: float) -> float:
        return LEFT + (WIDTH - LEFT - RIGHT) * min(max((seconds - start) / (end - start), 0), 1)

    def write(x: float, y: float, text: str, anchor: str, room: float = math.inf) -> None:
        shown = " ".join(text.split())[:200]
        while draw.textlength(shown, font) > room:
            shown = shown.removesuffix("...")[:-1] + "..."
        draw.text((x, y), shown, INK, font, anchor)

    legend = "height: score from 0 to 1" + ", dark strip: label" * (truth is not None)
    legend += f", {len(ranked) - len(rows)} more classes not shown" * (ranked != ranked[:MAX_ROWS])
    write(12, TOP / 2, title, "lm", room=WIDTH / 2)
    write(WIDTH - RIGHT, TOP / 2, legend if rows else "no detections", "rm")
    for tick in _ticks(start, end):
        draw.line([across(tick), TOP, across(tick), floor], GRID)
        write(across(tick), floor + 8, _clock(tick), "mt")
    for number, label in enumerate(rows):
        base, own = TOP + ROW * number + BAR + 6, found[found.labels == label]
        write(LEFT - 12, base - BAR / 2, label, "rm", room=LEFT - 24)
        draw.line([LEFT, base, WIDTH - RIGHT, base], GRID)
        for each in own.scores.argsort(kind="stable"):  # The best is drawn last, over its weaker copies.
            (left, right), score = sorted(map(across, own.times[each])), min(max(own.scores[each], 0), 1)
            if BAR * score >= 1:
                draw.rectangle(
                    [left, base - BAR * score, right, base],
                    _colour(label, 0.85 - 0.3 * score),
                    _colour(label, 0.35),
                )
        for left, right in labelled.times[labelled.labels == label]:
            draw.rectangle([across(left), base + 3, across(right), base + 3 + STRIP], INK)
    return torch.from_numpy(np.array(picture))


def _colour(label: str, lightness: float) -> tuple[int, ...]:
    hue = zlib.crc32(label.encode(errors="replace")) / 2**32
    return tuple(round(255 * each) for each in colorsys.hls_to_rgb(hue, lightness, 0.6))


def _ticks(start: float, end: float) -> list[float]:
    gaps = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800)
    gap = next(
        (each for each in gaps if end - start <= 12 * each), 3600 * math.ceil((end - start) / 12 / 3600)
    )
    return [number * gap for number in range(math.ceil(start / gap), math.floor(end / gap) + 1)]


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds, 1), 60)
    hours, minutes = divmod(int(minutes), 60)
    tail = f"{rest:04.1f}".removesuffix(".0")
    return f"{hours}:{minutes:02}:{tail}" if hours else f"{minutes}:{tail}"
