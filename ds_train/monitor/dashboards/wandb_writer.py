"""Sends a run's config, metrics and previews to Weights & Biases.

W&B cannot take a step back: its own rewinding needs a server, and not every server has it. So wandb/.sent
records what the W&B run holds. A job that repeats a step with the same results does not send it again, and
continues that W&B run, whose id is in wandb/run_id. If the results differ, a new one gets the whole history.
"""

import json
import math
import os
import secrets
import zlib
from collections import deque
from pathlib import Path
from typing import Any

import wandb

from ds_train.monitor.dashboards.feeder import USER_MESSAGE_PREFIX, send
from ds_train.monitor.history import MetricsLine, read_lines
from ds_train.monitor.preview_files import Preview

SUPERSEDED = "superseded"
"""The tag of a W&B run that another has replaced."""


class Writer:
    """Starts or continues the W&B run, for a job that starts at `first_step`."""

    def __init__(self, folder: Path, config: dict[str, Any], first_step: int) -> None:
        self.folder, self.config = folder, config
        self.id_file, self.sent_file = folder / "run_id", folder / ".sent"
        self.unfinished_file = folder / ".unfinished"
        """It exists while W&B may have lost some of what was sent, should this process be killed."""
        self.unconfirmed: deque[str] = deque()
        """The entries of `sent_file` that this job has not yet compared with the run's history."""
        if not self.id_file.exists():
            self._begin(os.getenv("WANDB_RUN_ID") or secrets.token_hex(6))
        was_killed = self.unfinished_file.exists()
        self._connect()
        if not self.sent_file.exists() or (was_killed and self.run.offline):
            self._start_anew("It is not known which steps the W&B run holds", first_step)
            return
        sent = self.sent_file.read_text(encoding="utf-8").splitlines(keepends=True)
        if was_killed:  # The server says how far it got.
            next_step = self.run.step
            sent = [entry for entry in sent if entry.endswith("\n") and int(entry.split()[0]) < next_step]
            self.sent_file.write_text("".join(sent), encoding="utf-8")
        self.unconfirmed.extend(sent)
        for line, _ in read_lines(folder.parent / "metrics.jsonl"):
            if line.step >= first_step:
                break
            if not self._confirm(line):
                send(self, line, folder.parent)
        self._send_config()

    def _begin(self, run_id: str) -> None:
        """Record that a W&B run with this id follows, which holds nothing yet."""
        self.sent_file.unlink(missing_ok=True)
        self.id_file.write_text(run_id, encoding="utf-8")
        self.sent_file.touch()
        self.unfinished_file.unlink(missing_ok=True)
        self.unconfirmed.clear()

    def _connect(self) -> None:
        configured = {key: value for key, value in self.config["logging"]["wandb"].items() if value}
        defaults: dict[str, Any] = {"project": "ds-train", "name": self.folder.parent.name}
        # W&B's environment variables override our defaults, and the config overrides both.
        defaults = {key: value for key, value in defaults.items() if f"WANDB_{key.upper()}" not in os.environ}
        self.run = wandb.init(
            **defaults | configured,
            id=self.id_file.read_text(encoding="utf-8").strip(),
            resume="allow",
            dir=self.folder.parent,
            settings=wandb.Settings(console="off"),
        )
        self.has_config = False
        self.run.define_metric("*", step_metric="step")
        where = f"offline, in {Path(self.run.dir).parent}" if self.run.offline else self.run.url
        print(f"{USER_MESSAGE_PREFIX}{where}", flush=True)

    def _send_config(self) -> None:
        """Send the job's config, once it is certain that the job continues this W&B run."""
        if not (self.has_config or self.unconfirmed):
            self.run.config.update(self.config, allow_val_change=True)
            self.has_config = True

    def _start_anew(self, cause: str, before_step: float) -> None:
        """Replace the W&B run by a new one, and send it the lines before this step."""
        print(f"{USER_MESSAGE_PREFIX}{cause}, so a new W&B run gets the whole history.", flush=True)
        self.run.tags = (*(self.run.tags or ()), SUPERSEDED)
        self.run.finish()
        self._begin(secrets.token_hex(6))
        self._connect()
        self._send_config()
        for line, _ in read_lines(self.folder.parent / "metrics.jsonl"):
            if line.step >= before_step:
                break
            send(self, line, self.folder.parent)

    def _confirm(self, line: MetricsLine) -> bool:
        """Return whether this line is the next one that W&B holds, and tick it off if so."""
        if is_held := bool(self.unconfirmed) and self.unconfirmed[0] == _entry(line):
            self.unconfirmed.popleft()
        return is_held

    def write(self, line: MetricsLine, previews: list[Preview]) -> None:
        if self._confirm(line):
            self._send_config()
            return
        if self.unconfirmed:
            self._start_anew(f"Step {line.step} differs from what W&B holds", line.step)
        media: dict[str, Any] = {}
        for preview in previews:
            path = str(preview.path)
            media[preview.tag] = wandb.Video(path, format="mp4") if preview.is_video else wandb.Image(path)
        self.unfinished_file.touch()
        with self.sent_file.open("a", encoding="utf-8") as file:
            file.write(_entry(line))
        self.run.log({"step": line.step, **line.metrics, **media}, step=line.step, commit=True)

    def close(self, *, job_failed: bool) -> None:
        if self.unconfirmed and not job_failed:
            self._start_anew("W&B holds later steps than the run does", math.inf)
        self.run.finish()
        self.unfinished_file.unlink(missing_ok=True)


def _entry(line: MetricsLine) -> str:
    """Return a line's step and a checksum of its results. Speeds are left out, since they never repeat."""
    results = {key: value for key, value in line.metrics.items() if not key.startswith("perf/")}
    return f"{line.step} {zlib.crc32(json.dumps(results, sort_keys=True).encode()):08x}\n"
