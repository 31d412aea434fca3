"""What a launcher starts: `deepspeed --hostfile hostfile ds_train/main.py CONFIG`."""

import sys
from pathlib import Path

if __name__ == "__main__" and not __package__:
    # Python puts this folder first on the path, where `data`, `config` and `models` would hide the user's.
    sys.path[:1] = [str(Path(__file__).absolute().parents[1])]

import argparse
import signal
import time
from collections.abc import Sequence

from ds_train.errors import RunError
from ds_train.stop import UNFINISHED, StopListener

GRACE_SECONDS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a config file, or a built-in one such as video_vae/tiny")
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override config keys",
    )
    parser.add_argument("--work-dir", help="the run's folder")
    parser.add_argument("--seed", help="the seed of all randomness")
    parser.add_argument(
        "--resume",
        nargs="?",
        type=Path,
        metavar="PATH",
        help="go on from this checkpoint (default: the newest)",
    )
    parser.add_argument("--id", type=whole_number, help="run in work_dir/id<ID>")
    parser.add_argument(
        "--not_eval", "--not-eval", action="store_true", help="write held-out results without scoring them"
    )
    parser.add_argument(
        "--disable_deterministic",
        "--disable-deterministic",
        action="store_true",
        help="allow faster kernels that do not repeat bit for bit",
    )
    parser.add_argument(
        "--ask-for-requeue",
        action="store_true",
        help=f"exit with status {UNFINISHED} if SIGUSR1 or train.time_limit stops the run before its end",
    )


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def config_options(arguments: argparse.Namespace) -> list[str]:
    """All overrides of the command line, as KEY=VALUE."""
    flags = {
        "work_dir": arguments.work_dir,
        "seed": arguments.seed,
        "evaluation.score": False if arguments.not_eval else None,
        "engine.deterministic": False if arguments.disable_deterministic else None,
    }
    return [*arguments.cfg_options, *(f"{key}={value}" for key, value in flags.items() if value is not None)]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Train from a config file, as one rank of a job.")
    add_arguments(parser)
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # The launcher inserts it.
    arguments = parser.parse_args(argv)
    listener = StopListener()

    from ds_train.engine.ranks import Ranks  # After the arguments, so that --help needs no torch.
    from ds_train.engine.run import train
    from ds_train.monitor.logs import log_to_console

    ranks = Ranks.from_environment()
    log_to_console(speaking=ranks.is_first)
    try:
        out_of_time = train(
            arguments.config, config_options(arguments), arguments.id, arguments.resume, ranks, listener
        )
    except RunError as error:
        if ranks.local_rank:
            # Most likely all ranks found this mistake. The first reports it, and the launcher then ends us.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(0 if listener.signal else GRACE_SECONDS)
        if not (ranks.local_rank and listener.signal):
            print(error, file=sys.stderr)
        return error.exit_status
    # From any other rank, it would make srun end the first while that finishes its dashboards.
    return UNFINISHED if out_of_time and arguments.ask_for_requeue and ranks.is_first else 0


if __name__ == "__main__":
    sys.exit(main())
