"""The `ds-train` command."""

import argparse
import sys
from collections.abc import Sequence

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


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ds-train", description="Train video and 3D models on DeepSpeed.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train on this machine")
    training.add_arguments(train)
    train.add_argument("--nproc", type=_count, help="number of ranks (default: one per GPU, or 1)")
    train.set_defaults(run=_train)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except RunError as error:
        print(error, file=sys.stderr)
        return error.exit_status
