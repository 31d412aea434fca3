"""Sends a run's config, metrics and previews to Weights & Biases.

All jobs of a run continue the same W&B run, whose id is kept in wandb/run_id.
"""

import os
import secrets
from pathlib import Path
from typing import Any

import wandb

from ds_train.monitor.dashboards.feeder import USER_MESSAGE_PREFIX
from ds_train.monitor.history import MetricsLine
from ds_train.monitor.preview_files import Preview


class Writer:
    """Starts or continues the W&B run. It needs no `first_step`, since it logs the step as a metric."""

    def __init__(self, folder: Path, config: dict[str, Any], first_step: int) -> None:
        if not (id_file := folder / "run_id").exists():
            id_file.write_text(os.getenv("WANDB_RUN_ID") or secrets.token_hex(6), encoding="utf-8")
        configured = {key: value for key, value in config["logging"]["wandb"].items() if value}
        defaults: dict[str, Any] = {"project": "ds-train", "name": folder.parent.name}
        # W&B's environment variables override our defaults, and the config overrides both.
        defaults = {key: value for key, value in defaults.items() if f"WANDB_{key.upper()}" not in os.environ}
        self.run = wandb.init(
            **defaults | configured,
            id=id_file.read_text(encoding="utf-8").strip(),
            resume="allow",
            dir=folder.parent,
            settings=wandb.Settings(console="off"),
        )
        self.run.config.update(config, allow_val_change=True)
        # W&B drops any step below the last step it got, but a job repeats steps after a crash. Our step is
        # therefore logged as a metric, which the charts use as their x axis.
        self.run.define_metric("*", step_metric="step")
        where = f"offline, in {Path(self.run.dir).parent}" if self.run.offline else self.run.url
        print(f"{USER_MESSAGE_PREFIX}{where}", flush=True)

    def write(self, line: MetricsLine, previews: list[Preview]) -> None:
        media: dict[str, Any] = {}
        for preview in previews:
            path = str(preview.path)
            media[preview.tag] = wandb.Video(path, format="mp4") if preview.is_video else wandb.Image(path)
        self.run.log({"step": line.step, **line.metrics, **media})

    def close(self) -> None:
        self.run.finish()
