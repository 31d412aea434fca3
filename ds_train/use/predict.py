"""`ds-train predict`."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ds_train.checkpoint.sources import open_model
from ds_train.config.overrides import override
from ds_train.config.schema import Precision
from ds_train.config.validate import validate_options
from ds_train.engine.precision import autocast
from ds_train.engine.ranks import Ranks
from ds_train.errors import RunError, UserError
from ds_train.task import Task
from ds_train.use.loading import build_for, fill, with_config


def predict(
    name: str,
    source: Path,
    destination: Path,
    *,
    config: str | None,
    ema: bool,
    precision: Precision,
    options: Sequence[str],
) -> None:
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    if destination.resolve() == source.resolve():
        raise UserError(f"The output would overwrite the input, {source}. Give -o another name.")
    stored = with_config(open_model(name), config)
    loaded = build_for(stored, None, ema=ema)
    if type(loaded.task).predict is Task.predict:
        raise UserError(f"{type(loaded.task).__name__} has no `predict`. Use ds_train.load_model instead.")
    if loaded.net != (main := next(iter(loaded.task.nets))):
        raise UserError(f"{name} holds only {loaded.net}, and predicting needs {main}.")
    given = {key: stored.clips[key] for key in loaded.task.options_from_data if key in stored.clips}
    for option in options:
        override(given, option)
    arguments = validate_options(loaded.task.predict, given, "--options", supplied=("source", "destination"))
    device = Ranks().device
    fill(loaded.module, loaded.weights).to(device)
    try:
        with torch.no_grad(), autocast(precision, device):
            loaded.task.predict(source, destination, **arguments)
    except OSError as error:
        raise RunError(f"{error.filename or destination}: {error.strerror}.") from None
