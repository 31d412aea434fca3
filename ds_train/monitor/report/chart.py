"""Draws one metric over the steps as an SVG line chart, with a line for each run."""

import math
from collections.abc import Mapping, Sequence
from html import escape

from ds_train.monitor.report.curve import Curve

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 360, 200, 56, 342, 10, 178
"""The picture's size in pixels, and the coordinates of the plot's edges inside it."""
MAX_DOTS = 40
"""A line of up to this many points also gets a dot, with a tooltip, at each point."""
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6bb1", "#777777")
"""Most come from the Okabe-Ito palette, which colour-blind readers can tell apart."""


def colour_of(run: int) -> str:
    """Return a run's colour. Beyond `COLOURS`, hues are 137 degrees apart, so that they rarely come close."""
    return COLOURS[run] if run < len(COLOURS) else f"hsl({run * 137 % 360} 55% 45%)"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.4g}"


def chart(title: str, curves: Mapping[int, Curve]) -> str:
    """Return an HTML figure of the curves, which are keyed by the index of their run.

    The y axis is logarithmic if the values span more than two powers of ten. Where a bin holds several
    points, the line is their mean, and a band shows their range.
    """
    bins = [bin_ for curve in curves.values() for bin_ in curve.bins]
    steps = [step for bin_ in bins for step in (bin_.first_step, bin_.last_step)]
    low, high = min(bin_.lowest for bin_ in bins), max(bin_.highest for bin_ in bins)
    is_logarithmic = low > 0 and high > 100 * low
    scale = math.log10 if is_logarithmic else float
    first, last = _widened(min(steps), max(steps), min_width=1)
    min_range = (abs(scale(high)) * 1e-3 or 1e-9) if high > low else (abs(high) or 1)
    bottom, top = _widened(scale(low), scale(high), min_range)

    def to_pixels(step: float, value: float) -> tuple[float, float]:
        across, up = (step - first) / (last - first), (scale(value) - bottom) / (top - bottom)
        return round(LEFT + across * (RIGHT - LEFT), 1), round(BOTTOM - 4 - up * (BOTTOM - TOP - 8), 1)

    elements = []
    for tick in _ticks(bottom, top, integers=is_logarithmic):
        y = to_pixels(first, value := 10**tick if is_logarithmic else tick)[1]
        elements.append(f'<path class="grid" d="M{LEFT} {y}H{RIGHT}"/>')
        elements.append(f'<text x="{LEFT - 6}" y="{y + 4}" text-anchor="end">{format_number(value)}</text>')
    for tick in _ticks(first, last, integers=True):
        x = to_pixels(tick, high)[0]
        elements.append(f'<text x="{x}" y="{HEIGHT - 6}" text-anchor="middle">{format_number(tick)}</text>')
    for run, curve in curves.items():
        colour = colour_of(run)
        line = [to_pixels(bin_.step, bin_.mean) for bin_ in curve.bins]
        if curve.points_per_bin > 1:
            upper = [to_pixels(bin_.step, bin_.highest) for bin_ in curve.bins]
            lower = [to_pixels(bin_.step, bin_.lowest) for bin_ in curve.bins]
            band = _svg_points(upper + lower[::-1])
            elements.append(f'<polygon points="{band}" fill="{colour}" opacity=".2"/>')
        elements.append(f'<polyline points="{_svg_points(line)}" stroke="{colour}"/>')
        for (x, y), bin_ in zip(line, curve.bins, strict=True) if len(line) <= MAX_DOTS else []:
            label = f"<title>step {bin_.first_step:,}: {bin_.mean:.6g}</title>"
            elements.append(f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}">{label}</circle>')
    caption = escape(title) + (" <small>log scale</small>" if is_logarithmic else "")
    svg_tag = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">'
    return f"<figure><figcaption>{caption}</figcaption>{svg_tag}{''.join(elements)}</svg></figure>"


def _widened(low: float, high: float, min_width: float) -> tuple[float, float]:
    """Widen a range evenly to at least `min_width`, so that a flat curve still has an axis."""
    extra = max(0, min_width - (high - low)) / 2
    return low - extra, high + extra


def _ticks(low: float, high: float, *, integers: bool) -> list[float]:
    """Return up to six axis ticks, whose spacing is 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(factor * power for factor in (1, 2, 5, 10) if (high - low) / (factor * power) <= 5.5)
    gap = max(gap, 1) if integers else gap
    return [count * gap for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _svg_points(points: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x},{y}" for x, y in points)
