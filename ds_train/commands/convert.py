"""`ds-train convert`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ds_train.registry import FORMATS
from ds_train.storage.module_state import whole_state
from ds_train.weights.export import check_is_free, write_export
from ds_train.weights.loading import load_network, with_config
from ds_train.weights.overlay import overlay_sources
from ds_train.weights.sources import open_model
from ds_train.weights.stored import StoredTensor

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def convert(
    sources: Sequence[str],
    destination: Path,
    *,
    config: str | None,
    net: str | None,
    ema: bool,
    dtype: str,
    max_file_bytes: int,
) -> None:
    check_is_free(destination)
    stored = with_config(overlay_sources([open_model(source) for source in sources], net, ema=ema), config)
    name = stored.choose(net)
    weights, averaged = stored.weights(name, ema=ema), ema and name in stored.ema
    if "task" not in stored.config:
        log.warning(
            "%s does not tell its architecture, so `load_model` needs an export made with --config.",
            sources[-1],
        )
    elif not stored.is_ours:
        name, module = load_network(stored, net, ema=ema)
        weights = {key: StoredTensor.of(tensor) for key, tensor in whole_state(module).items()}
    about: dict[str, Any] = {"net": name or None, "ema": averaged, "step": stored.step, "dtype": dtype}
    about |= {"custom_imports": stored.config.get("custom_imports", []), "task": stored.config.get("task")}
    about |= {"clips": stored.predict_options, "seed": stored.config.get("seed")}
    about["helpers"] = stored.origin.helpers if stored.origin else {}
    formats = list(FORMATS.everything().values()) if about["task"] else []
    foreign = next(filter(None, (kind().export_layout(about["task"], name) for kind in formats)), None)
    write_export(destination, weights, about, DTYPES[dtype], max_file_bytes, foreign)
    count = sum(each.layout.elements for each in weights.values())
    kind = "EMA" if averaged else "stored"
    log.info(
        "Wrote %s: %s values of %s's %s weights, from %s",
        destination,
        f"{count:,}",
        name or "the model",
        kind,
        stored.path,
    )
