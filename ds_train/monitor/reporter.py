"""The progress bar and metrics.jsonl."""

import logging
import time
from collections import defaultdict
from collections.abc import Generator, Mapping
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

from rich.console import Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text
from torch import nn

from ds_train.monitor import history
from ds_train.monitor.logs import console
from ds_train.task import Metrics

log = logging.getLogger(__name__)


class Reporter:
    """Without a path it writes nothing and draws nothing, as on all ranks but the first."""

    def __init__(self, metrics_path: Path | None) -> None:
        self.metrics_path = metrics_path
        self.losses: dict[str, float] = {}
        self.pace = self.arithmetic = ""

    def progress(self, steps: range) -> Generator[int, None, None]:
        """Count through the steps, with a bar if there is a terminal to draw it on."""
        bar = Progress(BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), console=console)
        row = bar.add_task("", total=steps.stop, completed=steps.start)
        live = Live(console=console, transient=True, get_renderable=lambda: Group(bar, Text(self._figures())))
        with live if self.metrics_path and console.is_terminal else nullcontext():
            start = time.monotonic()
            for step in steps:
                yield step
                rate = (step + 1 - steps.start) / (time.monotonic() - start)
                left = timedelta(seconds=round((steps.stop - step - 1) / rate))
                self.pace = f"{rate:.3g} steps/s, {left} left"
                bar.update(row, completed=step + 1, description=self.pace)

    def _figures(self) -> str:
        return "  ".join(
            [*(f"{net} {loss:.5g}" for net, loss in self.losses.copy().items()), self.arithmetic]
        ).strip()

    def report(self, step: int, metrics: Metrics) -> None:
        if not metrics or self.metrics_path is None:
            return
        history.append(self.metrics_path, step, metrics)
        sections: dict[str, list[str]] = defaultdict(list)
        for key, value in metrics.items():
            section, _, name = key.partition("/")
            if section == "train" and name.endswith("/loss"):
                self.losses[name.removesuffix("/loss")] = value
            elif section not in ("train", "perf"):
                sections[section].append(f"{name} {value:.4g}")
        if "perf/tflops" in metrics:
            share = f" ({metrics['perf/utilisation']:.0%} of peak)" if "perf/utilisation" in metrics else ""
            self.arithmetic = f"{metrics['perf/tflops']:.3g} TFLOP/s{share}"
        if "perf/samples_per_s" in metrics:  # In a terminal the bar shows this already.
            log.log(
                logging.DEBUG if console.is_terminal else logging.INFO,
                "step %d  %s",
                step,
                f"{self.pace}  {self._figures()}".strip(),
            )
        for section, values in sections.items():
            log.info("step %d  %s: %s", step, section, "  ".join(values))


def describe_parameters(nets: Mapping[str, nn.Module]) -> str:
    """A table of parameter counts, for each network and its direct parts."""
    rows = []
    for net, module in nets.items():
        parts = [
            (f"  {name}", part)
            for name, part in module.named_children()
            if any(True for _ in part.parameters())
        ]
        for name, part in [(net, module), *(parts if len(parts) > 1 else [])]:
            total = sum(each.numel() for each in part.parameters())
            trained = sum(each.numel() for each in part.parameters() if each.requires_grad)
            rows.append((name, f"{total:,}", f"{trained:,}"))
    width = max(len(name) for name, _, _ in rows)
    return "\n".join(f"{a:<{width}}  {b:>13}  {c:>13}" for a, b, c in [("", "parameters", "trained"), *rows])
