"""One W&B run for all jobs of a run."""

import os
import secrets
from pathlib import Path
from typing import Any

import wandb

from ds_train.monitor.dashboards.feeder import SAYS
from ds_train.monitor.history import Line
from ds_train.monitor.preview_files import Preview


class Writer:
    def __init__(self, folder: Path, config: dict[str, Any], first: int) -> None:
        if not (kept := folder / "run_id").exists():
            kept.write_text(os.getenv("WANDB_RUN_ID") or secrets.token_hex(6), encoding="utf-8")
        chosen = {key: value for key, value in config["logging"]["wandb"].items() if value}
        usual: dict[str, Any] = {"project": "ds-train", "name": folder.parent.name}
        self.run = wandb.init(
            **{key: value for key, value in usual.items() if f"WANDB_{key.upper()}" not in os.environ}
            | chosen,
            id=kept.read_text(encoding="utf-8").strip(),
            resume="allow",
            dir=folder.parent,
            settings=wandb.Settings(console="off"),
        )
        self.run.config.update(config, allow_val_change=True)
        # W&B drops a step below its last, as a job repeats them after a crash. So ours is an axis of its own.
        self.run.define_metric("*", step_metric="step")
        where = f"offline, in {Path(self.run.dir).parent}" if self.run.offline else self.run.url
        print(f"{SAYS}{where}", flush=True)

    def write(self, line: Line, previews: list[Preview]) -> None:
        media = {
            each.tag: wandb.Video(str(each.path), format="mp4")
            if each.is_video
            else wandb.Image(str(each.path))
            for each in previews
        }
        self.run.log({"step": line.step, **line.metrics, **media})

    def close(self) -> None:
        self.run.finish()
