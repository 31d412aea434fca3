"""Measures the memory that Robo3R needs at its full size for optimizer steps on small pictures.

    python benchmarks/reconstruction_memory.py [KEY=VALUE ...]

It runs the published recipe in one process, with the settings for a small card: ZeRO-3 and activation
checkpointing. It starts from random weights, trains on two generated views of 56x70, and saves a checkpoint.
The second step is the first that starts with the optimizer's state in memory. It needs 10 GB of disk.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ds_train.models.reconstruction import write_scenes


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_scenes(scenes := Path(folder, "scenes"), 1, frames=2, cameras=2)
        options = ["init_from=[]", "data.val=None", "evaluation.best=None", "optim.max_loss=None"]
        options += [f"data.train.root={scenes}", "data.train.views=2", "data.train.size=56,70"]
        options += ["data.batch_size=2", "data.micro_batch_size=2", "data.num_workers=0"]
        options += ["engine.zero_stage=3", "engine.activation_checkpointing=True"]
        options += ["task.keypoint_radius=4", "train.length=2", "logging.every=1", *sys.argv[1:]]
        command = [sys.executable, "-m", "ds_train.main", "reconstruction/robo3r", f"--work-dir={folder}/run"]
        start = time.perf_counter()
        subprocess.run([*command, "--cfg-options", *options], check=True)
        seconds = time.perf_counter() - start
        for line in map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines()):
            skipped, peak = line["train/model/skipped"], line["perf/peak_memory_gib"]
            print(f"Up to step {line['step']}: {peak:.1f} GiB, {skipped} steps skipped")
    resident = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"With the checkpoint: {resident:.1f} GiB resident, {seconds:.0f} s")


if __name__ == "__main__":
    main()
