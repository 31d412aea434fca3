"""Runs the start of a job on CPU ranks, up to its first save, to see what no look at its parts can show."""

import json
import logging
import os
import re
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ds_train.checkpoint.resume import Resumption
from ds_train.commands.plan.estimate import trace_passes
from ds_train.commands.plan.state import count_nets, helper_bytes
from ds_train.commands.verify import cpu_ranks
from ds_train.config.component import to_json
from ds_train.config.load import load_config
from ds_train.errors import UserError
from ds_train.training.setup import Setup

log = logging.getLogger(__name__)

MAX_BYTES = 2**31
MAX_SECONDS = 120
STEPS = 4
SAMPLES = 16
BYTES_PER_PARAMETER = 24
NEEDS_A_GPU = re.compile("CUDA|NVIDIA|cuda")


def try_job(
    name: str, options: Sequence[str], setup: Setup, ranks: int, resumption: Resumption | None
) -> None:
    """Raise `UserError` if it fails. Warn if it cannot be tried here."""
    config, peak, doubt = setup.config, 0, ""
    try:
        peak = trace_passes(config, setup.datasets["train"], config.engine.activation_checkpointing).peak
    except UserError as error:
        doubt = f" {error}"
    parameters = sum(sum(net.sizes) for net in count_nets(config, setup.task))
    if peak + BYTES_PER_PARAMETER * parameters + helper_bytes(setup.task) > MAX_BYTES:
        log.warning(
            "Warning: the model is too large to try on a CPU, so its loss ran without values.%s", doubt
        )
        return
    ranks = 1 if ranks == 1 or (resumption and config.data.micro_batches % 2) else 2
    checkpoint = resumption.checkpoint.path if resumption else None
    with tempfile.TemporaryDirectory(prefix="ds-train-check-") as temporary:
        path = Path(temporary, "trial.json")
        path.write_text(
            json.dumps(_shortened(setup, ranks, resumption) | {"work_dir": f"{temporary}/run"}),
            encoding="utf-8",
        )
        work = partial(_as_rank, name, options, path, checkpoint)
        # A fork of this process could run no backward pass, since this one has run one.
        status, said = cpu_ranks.run(
            work, ranks, Path(temporary, "errors"), start="forkserver", seconds=MAX_SECONDS
        )
    ending = "\n".join(said.replace(f"{path}: ", "").splitlines()[-12:])
    if status is None:
        log.warning("Warning: a trial on the CPU had not ended after %d seconds.%s", MAX_SECONDS, doubt)
    elif status and NEEDS_A_GPU.search(ending.rpartition("\n")[2]):
        log.warning("Warning: the task needs a GPU, so it could not be tried here.\n%s", ending)
    elif status:
        raise UserError(f"A trial of the first steps fails:\n{ending}")


def _as_rank(name: str, options: Sequence[str], trial: Path, checkpoint: Path | None) -> None:
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    load_config(name, options, ranks=None)  # It imports the user's modules from the config's own folder.
    cpu_ranks.train_as_rank(trial, [], checkpoint)


def _shortened(setup: Setup, ranks: int, resumption: Resumption | None) -> dict[str, Any]:
    """Keep the task, the data, the optimizer and the stage, and leave out what needs a GPU or takes long."""
    config, values = setup.config, to_json(setup.config)
    data, end = values["data"] | {"num_workers": 0}, STEPS
    if resumption:  # Its batch size is fixed.
        end = resumption.checkpoint.manifest.progress.step + 1
    else:
        data["batch_size"] = ranks * config.data.micro_batch_size
    engine = {key: values["engine"][key] for key in ("zero_stage", "activation_checkpointing")}
    engine["precision"] = "bf16-true" if config.engine.precision == "fp16" else config.engine.precision
    evaluation = values["evaluation"] | {"every": None, "test_every": None, "start": 0, "best": None}
    if max((len(setup.datasets[split]) for split in setup.datasets if split != "train"), default=0) > SAMPLES:
        evaluation |= {"max_samples": 2, "score": False}  # A metric may need the whole set.
    kept = {
        key: values[key] for key in ("task", "optim", "ema", "seed", "custom_imports", "init_from", "resume")
    }
    if resumption:
        kept["resume"] = values["resume"] | {
            "reset_nets": [name for name in config.resume.reset_nets if name not in resumption.nets]
        }
    return kept | {
        "data": data,
        "engine": engine,
        "train": {"length": values["train"]["length"], "stop_at": end},
        "evaluation": evaluation | {"previews": min(1, config.evaluation.previews)},
        "logging": {"count_flops": False},
    }
