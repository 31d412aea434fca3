"""Measures what checkpoints cost, and tests that they survive kills.

    python benchmarks/checkpoints.py                     WF-VAE-L; needs 20 GiB of memory and 15 GB of disk
    python benchmarks/checkpoints.py --config video_vae/tiny
    python benchmarks/checkpoints.py wait                how long training waits for a save in the background
    python benchmarks/checkpoints.py kills               100 kills of a job that saves in the background

Without a part, it times a step and a save at ZeRO-3 on two CPU ranks, a resume and a convert.
Memory is the resident set of rank 0. "added" is its peak during a phase, less what it was before the phase.
"""

import argparse
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
CLIP = ROOT / "ds_configs/footage/bigbuckbunny_256p.mp4"
MAX_WAIT_SHARE = 0.25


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


def measure_wait(scratch: Path, width: int, every: int = 8, saves: int = 4) -> bool:
    """Print the wait for each save and the steps' times, and return whether all waits are short enough."""
    from tests.support.jobs import checkpoints, lines, train
    from tests.support.toys import regression

    config = regression(
        optim=dict(type="AdamW", lr=1e-4),
        engine=dict(precision="fp32", zero_stage=2),
        train=dict(length=every * (saves + 1)),
        checkpoint=dict(every=every, keep=1),
    )
    config["task"]["model"]["width"], config["data"]["batch_size"] = width, 8
    shares = []
    for ranks in (1, 2):
        train(config, run := scratch / f"ranks_{ranks}", ranks=ranks, timeout=600).ok()
        size = sum(path.stat().st_size for path in checkpoints(run)[-1].iterdir())
        print(f"{ranks} x cpu, checkpoints of {size / 2**20:.0f} MiB, load {os.getloadavg()[0]:.1f}")
        times = [
            (line["perf/save_wait_s"], line["perf/save_s"]) for line in lines(run) if "perf/save_s" in line
        ]
        print(
            "  waits:",
            ", ".join(f"{wait:.3f} of {total:.2f} s ({wait / total:.0%})" for wait, total in times),
        )
        shares += [wait / total for wait, total in times]
        steps: dict[bool, list[float]] = {False: [], True: []}
        is_writing = False
        for line in lines(run)[4:]:  # The first steps warm up.
            steps[is_writing].append(8 / line["perf/samples_per_s"])
            is_writing = line["step"] % every == 0 or (is_writing and "perf/save_s" not in line)
        alone, beside = (statistics.median(steps[key]) for key in (False, True))
        print(
            f"  median step {alone:.3f} s alone ({len(steps[False])} steps), "
            f"{beside:.3f} s beside a writer ({len(steps[True])} steps): {beside / alone - 1:+.0%}"
        )
    return max(shares) <= MAX_WAIT_SHARE


def survive_kills(scratch: Path, kills: int) -> bool:
    """Kill a job on two ranks again and again, and raise unless its run ends like an undisturbed one."""
    from tests.checkpoint.test_resume import assert_identical, full
    from tests.support.jobs import start, train

    config = full(
        train=dict(length=4 * kills + 20),
        checkpoint=dict(every=1, keep=1),
        logging=dict(every=3, count_flops=False),
    )
    train(config, scratch / "undisturbed", ranks=2, timeout=600).ok()
    chance, caught, run = random.Random(0), 0, scratch / "run"
    for _ in range(kills):
        # The kill comes at a random time after the job has begun a random one of its first three saves.
        seen, job = set(run.glob("*/.step_*")), start(config, run, ranks=2)
        for _ in range(chance.randint(1, 3)):
            job.wait_until(lambda seen=seen: set(run.glob("*/.step_*")) - seen)
            seen |= set(run.glob("*/.step_*"))
        time.sleep(chance.uniform(0, 0.05))
        chance.shuffle(job.processes)
        assert "damaged" not in job.kill().out
        caught += any(run.glob("*/.step_*"))
    assert "damaged" not in train(config, run, ranks=2, timeout=600).ok().out
    assert_identical(run, scratch / "undisturbed")
    print(
        f"{kills} kills, of which {caught} left a checkpoint half written or half removed: the same tensors, "
        f"metrics and best step as without them. Load {os.getloadavg()[0]:.1f}"
    )
    return not any(run.glob("*/.step_*"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["wait", "kills"])
    parser.add_argument("--config", default="video_vae/wfvae_l")
    parser.add_argument("--width", type=int, default=3500, help="of the square layer that `wait` trains")
    parser.add_argument("--kills", type=int, default=100)
    arguments = parser.parse_args()
    if arguments.part is None:
        measure_phases(arguments.config)
        return 0
    # These parts fork toy jobs, as the tests do.
    sys.path.insert(0, str(ROOT))
    os.environ.update(DS_ACCELERATOR="cpu", PYTHONPATH=str(ROOT))
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.part == "wait":
            return 0 if measure_wait(Path(scratch), arguments.width) else 1
        return 0 if survive_kills(Path(scratch), arguments.kills) else 1


def measure_phases(config: str) -> None:
    """Print the time and memory of each phase of training, resuming and converting this config."""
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
