"""What the page reads of a run's folder."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_train.config.component import flattened
from ds_train.errors import UserError, some
from ds_train.monitor.history import lines_from
from ds_train.monitor.preview_files import Preview, previews_at


@dataclass(frozen=True)
class Run:
    name: str
    config: dict[str, Any]
    step: int
    curves: dict[str, list[tuple[int, float]]]
    previews: list[Preview]

    @property
    def settings(self) -> dict[str, str]:
        """The config by dotted keys."""
        return flattened(self.config)


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Each is named by what tells its folder from the others."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    common = os.path.commonpath([path.parent for path in paths])
    return [_read(path, str(path.relative_to(common))) for path in paths]


def _read(folder: Path, name: str) -> Run:
    if not any((folder / each).is_file() for each in ("metrics.jsonl", "train.log")):
        inner = sorted(str(path.parent) for path in folder.glob("*/metrics.jsonl"))
        hint = f"It holds runs: name {some(inner)}." if inner else "Name the --work-dir of a training."
        raise UserError(f"{folder} is no run's folder, since it has no metrics.jsonl. {hint}")
    try:
        config = dict(json.loads((folder / "config.json").read_bytes()))
        lines, _ = lines_from(folder / "metrics.jsonl")
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None
    except (TypeError, ValueError):
        raise UserError(f"{folder / 'config.json'} is damaged. The run's next job writes it anew.") from None
    curves = defaultdict(list)
    for line in lines:
        for key, value in line.metrics.items():
            curves[key].append((line.step, value))
    step = lines[-1].step if lines else 0
    # Later ones are from before the run went back to an earlier checkpoint.
    return Run(name, config, step, dict(curves), [each for each in previews_at(folder) if each.step <= step])
