"""Measures the time and memory of a step and a save at ZeRO-3 on two CPU ranks, a resume and a convert.

    python benchmarks/checkpoints.py                     WF-VAE-L; needs 20 GiB of memory and 15 GB of disk
    python benchmarks/checkpoints.py --config video_vae/tiny

Memory is the resident set of rank 0. "added" is its peak during a phase, less what it was before the phase.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

CLIP = Path(__file__).parents[1] / "ds_configs/footage/bigbuckbunny_256p.mp4"


def resident_gib(field: str) -> float:
    """Return a memory figure of /proc/self/status, such as VmRSS, in GiB."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 2**20


def measured(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that rank 0 prints the time and memory of each call."""

    def run(*args: Any, **kwargs: Any) -> Any:
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before, start = resident_gib("VmRSS"), time.perf_counter()
        result = function(*args, **kwargs)
        seconds, peak = time.perf_counter() - start, resident_gib("VmHWM")
        if os.environ.get("RANK", "0") == "0":
            print(
                f"{name:22}{seconds:7.1f} s   peak {peak:5.2f} GiB   added {peak - before:5.2f} GiB",
                file=sys.stderr,
            )
        return result

    return run


def as_rank(arguments: list[str]) -> int:
    """Run one rank of a training job, with its phases measured."""
    from ds_train import main
    from ds_train.checkpoint import save
    from ds_train.training import run, step

    run.resume_from = measured("verify, if resuming", run.resume_from)
    step.Trainer.__init__ = measured("start engines, load", step.Trainer.__init__)
    step.Trainer.update = measured("step", step.Trainer.update)
    save.Saver.save = measured("save", save.Saver.save)
    return main.main(arguments)


def as_converter(arguments: list[str]) -> int:
    """Run `ds-train convert`, and measure it."""
    import ds_train.commands.convert  # noqa: F401 (importing torch is no part of converting)
    from ds_train import cli

    return measured("convert", cli.main)(["convert", *arguments])


def spawn(role: str, arguments: list[str], ranks: int = 1) -> None:
    """Run this script in `ranks` processes, as a "rank" or a "converter", and wait for them."""
    job = {"DS_ACCELERATOR": "cpu", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29517"}
    job |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, role, *arguments],
            env=os.environ | job | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdout=subprocess.DEVNULL,
        )
        for rank in range(ranks)
    ]
    if any([process.wait() for process in processes]):  # noqa: C419 (wait for all)
        raise SystemExit(1)


def file_sizes(folder: Path) -> str:
    return ", ".join(
        f"{path.name} {path.stat().st_size / 2**30:.2f} GiB" for path in sorted(folder.glob("*.safetensors"))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", default="video_vae/wfvae_l")
    config = parser.parse_args().config
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        options = [
            *(
                config,
                "--work-dir",
                str(run),
                "--cfg-options",
                "engine.zero_stage=3",
                "engine.precision=fp32",
            ),
            *(
                f"data.train.root={CLIP}",
                "data.train.num_frames=5",
                "data.train.size=32",
                "data.batch_size=2",
            ),
            *("data.val=None", "evaluation.best=None", "task.perceptual=None", "task.lpips_metric=None"),
            *("data.num_workers=0", "train.length=3"),
        ]
        print("Two ranks:", flush=True)
        spawn("rank", [*options, "train.stop_at=1"], ranks=2)
        print(file_sizes(run / "checkpoints/step_00000001"), "\nOne rank:", flush=True)
        spawn("rank", options)
        spawn("converter", [str(run), f"{scratch}/export"])
        print(file_sizes(Path(scratch, "export")))


if __name__ == "__main__":
    roles = {"rank": as_rank, "converter": as_converter}
    sys.exit(roles[sys.argv[1]](sys.argv[2:]) if sys.argv[1:2] and sys.argv[1] in roles else main())
