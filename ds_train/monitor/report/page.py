"""Assembles the HTML report: a summary table, charts, previews and the config of each run.

Every name, key and value from a run must go through `escape` before it enters the page.
"""

import base64
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from ds_train.config.component import flattened
from ds_train.errors import UserError
from ds_train.monitor.preview_files import Preview
from ds_train.monitor.report.chart import chart, colour_of, format_number
from ds_train.monitor.report.runs import SPEED_PREFIX, Run, read_runs
from ds_train.storage.writing import atomic_write

log = logging.getLogger(__name__)

MAX_PREVIEW_BYTES = 30 * 2**20
CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"
STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 1240px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #8884; }
nav a { margin-right: 1rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem 1.6rem .2rem 0; text-align: left; border-bottom: 1px solid #8882; min-width: 6rem; }
.tiles { display: grid; gap: 1rem 1.5rem; grid-template-columns: repeat(auto-fill, minmax(280px, 1fr)); }
.wide { grid-template-columns: repeat(auto-fit, minmax(280px, 1fr)); }
figure { margin: 0; }
figcaption, small { font-size: .85rem; }
small { opacity: .65; }
svg text { font-size: 11px; fill: currentColor; opacity: .7; }
polyline { fill: none; stroke-width: 1.6; }
.grid { stroke: #8883; }
img, video { width: 100%; max-height: 70vh; object-fit: contain; image-rendering: pixelated; }
pre { white-space: pre-wrap; }
"""


def write_report(folders: Sequence[Path], output: Path | None) -> None:
    """Write the report on these runs.

    By default it goes into the run's folder or, for several runs, into the current folder.
    """
    runs = read_runs(folders)
    output = output or Path(folders[0] if len(runs) == 1 else "", "report.html")
    output = output / "report.html" if output.is_dir() else output
    if output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"-o must name an .html file, and not {output}.")
    try:
        with atomic_write(output) as partial:
            partial.write_text(_page(runs), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"{output} was not written: {error.strerror}. Name another place with -o.") from None
    log.info("Wrote %s", output)


def _page(runs: Sequence[Run]) -> str:
    keys = sorted({key for run in runs for key in run.curves})
    training = [key for key in keys if key.startswith("train/")]
    speed = [key for key in keys if key.startswith(SPEED_PREFIX)]
    held_out = sorted(set(keys) - {*training, *speed}, key=lambda key: key.split("/")[::-1])
    sections = {
        "Summary": _summary(runs, held_out, [key for key in training if key.endswith("/loss")], speed),
        "Held-out": _charts(runs, held_out),
        "Training": _charts(runs, sorted(training, key=lambda key: not key.endswith("/loss"))),
        "Throughput": _charts(runs, speed),
        "Previews": "".join(_previews(runs)),
        "Config": _configs(runs),
    }
    shown = [name for name in sections if sections[name]]
    links = "".join(f'<a href="#{name}">{name}</a>' for name in shown)
    body = "\n".join(f'<h2 id="{name}">{name}</h2>{sections[name]}' for name in shown)
    title = escape(", ".join(run.name for run in runs))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_SECURITY_POLICY}">'
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1><nav>{links}</nav>\n{body}</html>\n"
    )


def _label(run: Run) -> str:
    """Return a run's name, after a square of its colour in the charts."""
    return f'<span style="color: {colour_of(run.index)}">&#9632;</span> {escape(run.name)}'


def _table(runs: Sequence[Run], rows: Iterable[Sequence[str]]) -> str:
    """Return a table with a column for each run. Each row starts with its label."""
    head = "".join(f"<th>{_label(run)}</th>" for run in runs)
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f'<div class="scroll"><table><tr><th></th>{head}</tr>{body}</table></div>'


def _summary(runs: Sequence[Run], held_out: list[str], losses: list[str], speed: list[str]) -> str:
    """Return a table of the latest held-out metrics and losses, and the median of each throughput metric."""

    def cell(run: Run, key: str) -> str:
        if key not in run.curves:
            return ""
        return format_number(run.medians[key] if key in speed else run.curves[key].latest)

    rows = [
        ["task", *(flattened(run.config).get("task.type", "") for run in runs)],
        ["step", *(f"{run.step:,}" for run in runs)],
    ]
    for key in held_out + losses + speed:
        rows.append([f"{key}, median" if key in speed else key, *(cell(run, key) for run in runs)])
    return _table(runs, rows)


def _charts(runs: Sequence[Run], keys: list[str]) -> str:
    charts = (chart(key, {run.index: run.curves[key] for run in runs if key in run.curves}) for key in keys)
    legend = " &emsp;".join(map(_label, runs)) if len(runs) > 1 else ""
    return f'<p>{legend}</p><div class="tiles">{"".join(charts)}</div>' if keys else ""


def _previews(runs: Sequence[Run]) -> Iterator[str]:
    """Yield the previews as HTML: one run's first, middle and latest, or each of several runs' latest."""
    bytes_left, left_out = MAX_PREVIEW_BYTES, 0
    for tag in sorted({preview.tag for run in runs for preview in run.previews}):
        figures = []
        for run in runs:
            series = [preview for preview in run.previews if preview.tag == tag]
            shown = series[-1:] if len(runs) > 1 else [series[0], series[len(series) // 2], series[-1]]
            for preview in dict.fromkeys(shown):
                if (size := preview.path.stat().st_size) > bytes_left:
                    left_out += 1
                    continue
                bytes_left -= size
                caption = f"{_label(run)}, step {preview.step:,}"
                figures.append(f"<figure><figcaption>{caption}</figcaption>{_embedded(preview)}</figure>")
        yield f'<h3>{escape(tag)}</h3><div class="tiles wide">{"".join(figures)}</div>' if figures else ""
    if left_out:
        yield f"<p>{left_out} more are left out, to keep this page small. They are in previews/.</p>"


def _embedded(preview: Preview) -> str:
    content = base64.b64encode(preview.path.read_bytes()).decode()
    if preview.is_video:
        return f'<video autoplay loop muted playsinline src="data:video/mp4;base64,{content}"></video>'
    return f'<img alt="{escape(preview.tag)}" src="data:image/png;base64,{content}">'


def _configs(runs: Sequence[Run]) -> str:
    """Return each run's whole config. For several runs, a table of the keys that differ comes first."""
    full_configs = "".join(
        f"<details{' open' if len(runs) == 1 else ''}><summary>{_label(run)}</summary>"
        f"<pre>{escape(json.dumps(run.config, indent=2, ensure_ascii=False))}</pre></details>"
        for run in runs
    )
    if len(runs) == 1:
        return full_configs
    settings = [flattened(run.config) for run in runs]
    rows = [[key, *(values.get(key, "") for values in settings)] for key in sorted(set().union(*settings))]
    differing = (row for row in rows if len(set(row[1:])) > 1)
    return f"<p>Where they differ:</p>{_table(runs, differing)}{full_configs}"
