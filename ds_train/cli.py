"""The `ds-train` command."""

import argparse
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ds_train.commands.train import command as train_command
from ds_train.errors import run_command

PAIRS: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "KEY=VALUE"}


def _check(arguments: argparse.Namespace) -> int:
    from ds_train.commands.check.command import check

    folder = [] if arguments.work_dir is None else [f"work_dir={arguments.work_dir}"]
    check(arguments.config, [*arguments.cfg_options, *folder], arguments.gpus)
    return 0


def _plan(arguments: argparse.Namespace) -> int:
    from ds_train.commands.plan.command import plan

    plan(arguments.config, arguments.cfg_options, arguments.gpus, arguments.card, as_json=arguments.json)
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    from ds_train.commands.verify.command import verify

    verify(arguments.config, arguments.cfg_options, arguments.steps)
    return 0


def _report(arguments: argparse.Namespace) -> int:
    from ds_train.commands.report import report

    report(arguments.runs, arguments.output)
    return 0


def _convert(arguments: argparse.Namespace) -> int:
    from ds_train.commands.convert import convert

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
    from ds_train.commands.eval import evaluate

    metrics = evaluate(arguments.model, arguments.config, arguments.cfg_options, arguments.output)
    print(json.dumps(metrics, indent=2))
    return 0


def _predict(arguments: argparse.Namespace) -> int:
    from ds_train.commands.predict import predict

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


def _scan(arguments: argparse.Namespace) -> int:
    from ds_train.commands.scan.command import scan
    from ds_train.commands.scan.contact_sheet import choose_sheet, write_contact_sheet
    from ds_train.commands.scan.report import print_report, to_json
    from ds_train.data.sampling import Sampling
    from ds_train.storage.ownership import outputs_of

    sampling = Sampling(arguments.num_frames, arguments.stride, arguments.fps)
    with outputs_of("scan", [arguments.folder]):
        path = choose_sheet(arguments.sheet)
        findings = scan(
            arguments.folder,
            sampling,
            decord=arguments.backend == "decord",
            jobs=arguments.jobs,
            assume_bt709=arguments.assume_bt709,
        )
        sheet = write_contact_sheet(findings, path)
    if arguments.json:
        print(json.dumps(to_json(findings, sheet), indent=2))
    else:
        print_report(findings, sheet)
    return 0


def _prepare(arguments: argparse.Namespace) -> int:
    from ds_train.commands.prepare.command import Settings, prepare

    settings = Settings(
        arguments.size, arguments.gop, arguments.crf, arguments.source_fps, arguments.assume_bt709
    )
    prepare(arguments.source, arguments.destination, settings, arguments.jobs)
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ds-train", description="Train video and 3D models on DeepSpeed.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train on this machine, or on those of a hostfile")
    train_command.add_arguments(train)
    train.set_defaults(run=train_command.train)
    _add_run_commands(commands)

    def add(
        name: str, run: Callable[[argparse.Namespace], int], summary: str, model: str, **many: Any
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        command.add_argument(
            model,
            help="a run, a checkpoint, an export, another project's weights or a Hugging Face name",
            **many,
        )
        command.add_argument(
            "--config", help="a config for what those files do not hold: data, or the architecture"
        )
        command.set_defaults(run=run)
        return command

    no_ema: dict[str, Any] = {"dest": "ema", "action": "store_false", "help": "use the live weights"}

    evaluate = add("eval", _evaluate, "print a model's metrics on the held-out data as JSON", "model")
    evaluate.add_argument("--cfg-options", help="override config keys", **PAIRS)
    evaluate.add_argument("-o", "--output", type=Path, help="a folder for results, such as detections")

    predict = add("predict", _predict, "apply a model to a file or a folder", "model")
    predict.add_argument("input", type=Path)
    predict.add_argument("-o", "--output", type=Path, required=True)
    predict.add_argument("--no-ema", **no_ema)
    predict.add_argument("--precision", type=str.lower, choices=["fp32", "bf16", "fp16"], default="fp32")
    predict.add_argument("--options", help="settings of the model's family", **PAIRS)

    convert = add(
        "convert", _convert, "write one network as config.json and model.safetensors", "source", nargs="+"
    )
    convert.epilog = "Of several sources, each is laid over those before it."
    convert.add_argument("destination", type=Path)
    convert.add_argument("--no-ema", **no_ema)
    convert.add_argument("--net", help="which network (default: the task's main one)")
    convert.add_argument("--dtype", type=_dtype, choices=["fp32", "bf16", "fp16"], default="fp32")
    convert.add_argument("--max-file-gb", type=_positive, default=5, help="split larger exports (default: 5)")
    _add_data_commands(commands)
    return parser


def _add_run_commands(commands: Any) -> None:
    check = commands.add_parser("check", help="find all that would keep a job from starting")
    check.add_argument("--work-dir", help="the run's folder")
    check.set_defaults(run=_check)
    plan = commands.add_parser("plan", help="estimate each GPU's memory, without a GPU")
    plan.add_argument("--card", help="what it must fit: GiB, or a name such as H100")
    plan.add_argument("--json", action="store_true", help="print bytes as JSON")
    plan.set_defaults(run=_plan)
    verify = commands.add_parser("verify", help="find out whether a task is safe to shard and to resume")
    verify.add_argument("--steps", type=_count, default=4, help="in each run (default: 4)")
    verify.set_defaults(run=_verify)
    for command in (check, plan, verify):
        command.add_argument("config", help="a config file, or a built-in one such as video_vae/tiny")
        command.add_argument("--cfg-options", help="override config keys", **PAIRS)
    for command in (check, plan):
        command.add_argument(
            "--gpus", "--nproc", type=_count, default=1, help="on all nodes together (default: 1)"
        )

    report = commands.add_parser("report", help="write one HTML page on a run, or on several side by side")
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    report.add_argument(
        "-o", "--output", type=Path, help="default: report.html in the run, or here for several"
    )
    report.set_defaults(run=_report)


def _add_data_commands(commands: Any) -> None:
    recordings = "a folder of videos, frame folders or HDF5 files; a list file; or one of those"
    scan = commands.add_parser("scan", help="read every frame of a collection, and report on each file")
    scan.add_argument("folder", type=Path, help=recordings)
    scan.add_argument("--json", action="store_true", help="print the report as JSON")
    scan.add_argument("--num-frames", type=_count, default=25, help="frames in a clip (default: 25)")
    scan.add_argument("--stride", type=_count, default=1, help="their distance in frames (default: 1)")
    scan.add_argument("--fps", type=_positive, help="or their rate")
    scan.add_argument(
        "--backend",
        type=str.lower,
        choices=["pyav", "decord"],
        help="with decord, name the files it misreads",
    )
    scan.add_argument("--sheet", type=Path, help="the contact sheet (default: contact_sheet.jpg)")
    scan.set_defaults(run=_scan)

    prepare = commands.add_parser("prepare", help="encode a collection once, so that it reads quickly")
    prepare.add_argument("source", type=Path, help=recordings)
    prepare.add_argument("destination", type=Path)
    prepare.add_argument("--size", type=_count, default=256, help="the short side, at most (default: 256)")
    prepare.add_argument("--gop", type=_count, default=12, help="frames between key frames (default: 12)")
    prepare.add_argument(
        "--crf",
        type=int,
        choices=range(52),
        default=16,
        metavar="0..51",
        help="lower is better and larger (default: 16)",
    )
    prepare.add_argument(
        "--source-fps", type=_positive, help="the rate of frame folders and arrays (default: 25)"
    )
    prepare.set_defaults(run=_prepare)
    for command in (scan, prepare):
        command.add_argument(
            "--assume-bt709",
            action=argparse.BooleanOptionalAction,
            default=True,
            help="read HD that names no colour matrix as players do (the default), or else as FFmpeg does",
        )
        command.add_argument("--jobs", type=_count, help="files at a time (default: one per core, up to 32)")


def _dtype(text: str) -> str:
    return text.lower().replace("bfloat", "bf").replace("float", "fp")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    return run_command(lambda: arguments.run(arguments))
