"""`ds-train report` writes one HTML page about a run, or about several runs side by side."""

from pathlib import Path

from ds_train.monitor.report.page import write_report
from ds_train.storage.ownership import outputs_of


def report(runs: list[Path], output: Path | None) -> None:
    with outputs_of("report"):
        write_report(runs, output)
