"""Curves over steps, as SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape

from ds_train.monitor.report.curve import Curve

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 360, 200, 56, 342, 10, 178
MOST_DOTS = 40
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6bb1", "#777777")
"""Most are Okabe and Ito's, which colour-blind readers can tell apart."""


def colour(run: int) -> str:
    return COLOURS[run] if run < len(COLOURS) else f"hsl({run * 137 % 360} 55% 45%)"


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.4g}"


def chart(title: str, curves: Mapping[int, Curve]) -> str:
    """`curves` by the number of their run. Values that span two powers of ten get a logarithmic axis."""
    bins = [part for curve in curves.values() for part in curve.bins]
    steps = [step for part in bins for step in (part.first_step, part.last_step)]
    low, high = min(part.lowest for part in bins), max(part.highest for part in bins)
    logarithmic = low > 0 and high > 100 * low
    warp = math.log10 if logarithmic else float
    first, last = _span(min(steps), max(steps), least=1)
    bottom, top = _span(
        warp(low), warp(high), least=abs(warp(high)) * 1e-3 or 1e-9 if high > low else abs(high) or 1
    )

    def place(step: float, value: float) -> tuple[float, float]:
        across, up = (step - first) / (last - first), (warp(value) - bottom) / (top - bottom)
        return round(LEFT + across * (RIGHT - LEFT), 1), round(BOTTOM - 4 - up * (BOTTOM - TOP - 8), 1)

    parts = []
    for tick in _ticks(bottom, top, whole=logarithmic):
        y = place(first, value := 10**tick if logarithmic else tick)[1]
        parts.append(f'<path class="grid" d="M{LEFT} {y}H{RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y + 4}" text-anchor="end">{number(value)}</text>')
    for tick in _ticks(first, last, whole=True):
        parts.append(
            f'<text x="{place(tick, high)[0]}" y="{HEIGHT - 6}" text-anchor="middle">{number(tick)}</text>'
        )
    for run, curve in curves.items():
        paint = colour(run)
        line = [place(part.step, part.mean) for part in curve.bins]
        if curve.points_per_bin > 1:
            upper = [place(part.step, part.highest) for part in curve.bins]
            lower = [place(part.step, part.lowest) for part in curve.bins]
            parts.append(f'<polygon points="{_path(upper + lower[::-1])}" fill="{paint}" opacity=".2"/>')
        parts.append(f'<polyline points="{_path(line)}" stroke="{paint}"/>')
        for (x, y), part in zip(line, curve.bins, strict=True) if len(line) <= MOST_DOTS else []:
            label = f"<title>step {part.first_step:,}: {part.mean:.6g}</title>"
            parts.append(f'<circle cx="{x}" cy="{y}" r="2.5" fill="{paint}">{label}</circle>')
    caption = escape(title) + " <small>log scale</small>" * logarithmic
    svg = (
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    )
    return f"<figure><figcaption>{caption}</figcaption>{svg}</figure>"


def _span(low: float, high: float, least: float) -> tuple[float, float]:
    extra = max(0, least - (high - low)) / 2
    return low - extra, high + extra


def _ticks(low: float, high: float, *, whole: bool) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = max(
        next(factor * power for factor in (1, 2, 5, 10) if (high - low) / (factor * power) <= 5.5), whole
    )
    return [count * gap for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _path(places: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x},{y}" for x, y in places)
