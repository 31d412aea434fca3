"""The `ds-train` command."""

import argparse
import json
import logging
import math
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ds_train import main as training
from ds_train.errors import RunError
from ds_train.launch import launch


def _train(arguments: argparse.Namespace) -> int:
    import torch

    options = training.config_options(arguments)
    forwarded = [arguments.config, *(f"--cfg-options={option}" for option in options)]
    forwarded += [f"--resume={arguments.resume}"] if arguments.resume else []
    ranks = arguments.nproc or max(1, torch.cuda.device_count())
    return training.main(forwarded) if ranks == 1 else launch(forwarded, ranks)


def _convert(arguments: argparse.Namespace) -> int:
    from ds_train.use.convert import convert

    convert(
        arguments.source,
        arguments.destination,
        config=arguments.config,
        net=arguments.net,
        ema=arguments.ema,
        dtype=arguments.dtype,
        max_file_bytes=round(arguments.max_file_gb * 1e9),
    )
    return 0


def _evaluate(arguments: argparse.Namespace) -> int:
    from ds_train.use.evaluate import evaluate

    print(json.dumps(evaluate(arguments.model, arguments.config, arguments.cfg_options), indent=2))
    return 0


def _predict(arguments: argparse.Namespace) -> int:
    from ds_train.use.predict import predict

    predict(
        arguments.model,
        arguments.input,
        arguments.output,
        config=arguments.config,
        ema=arguments.ema,
        precision=arguments.precision,
        options=arguments.options,
    )
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _size(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size above 0")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ds-train", description="Train video and 3D models on DeepSpeed.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train on this machine")
    training.add_arguments(train)
    train.add_argument("--nproc", type=_count, help="number of ranks (default: one per GPU, or 1)")
    train.set_defaults(run=_train)

    def add(
        name: str, run: Callable[[argparse.Namespace], int], summary: str, model: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        command.add_argument(
            model, help="a run, a checkpoint, an export, another project's weights or a Hugging Face name"
        )
        command.add_argument(
            "--config", help="a config for what those files do not hold: data, or the architecture"
        )
        command.set_defaults(run=run)
        return command

    pairs: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "KEY=VALUE"}
    no_ema: dict[str, Any] = {"dest": "ema", "action": "store_false", "help": "use the live weights"}

    evaluate = add("eval", _evaluate, "print a model's metrics on the held-out data as JSON", "model")
    evaluate.add_argument("--cfg-options", help="override config keys", **pairs)

    predict = add("predict", _predict, "apply a model to a file or a folder", "model")
    predict.add_argument("input", type=Path)
    predict.add_argument("-o", "--output", type=Path, required=True)
    predict.add_argument("--no-ema", **no_ema)
    predict.add_argument("--precision", type=str.lower, choices=["fp32", "bf16", "fp16"], default="fp32")
    predict.add_argument("--options", help="settings of the model's family", **pairs)

    convert = add("convert", _convert, "write one network as config.json and model.safetensors", "source")
    convert.add_argument("destination", type=Path)
    convert.add_argument("--no-ema", **no_ema)
    convert.add_argument("--net", help="which network (default: the task's main one)")
    convert.add_argument("--dtype", type=_dtype, choices=["fp32", "bf16", "fp16"], default="fp32")
    convert.add_argument("--max-file-gb", type=_size, default=5, help="split larger exports (default: 5)")
    return parser


def _dtype(text: str) -> str:
    return text.lower().replace("bfloat", "bf").replace("float", "fp")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # To standard error, so that what `eval` prints can be piped. Training sets up its own logging.
    logger = logging.getLogger("ds_train")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    try:
        return arguments.run(arguments)
    except RunError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
