"""Training speed of the video VAE: ds-train beside a plain autocast loop over the same networks.

    python benchmarks/video_vae.py                       the published L recipe; needs a GPU
    python benchmarks/video_vae.py --config video_vae/tiny

The plain loop takes the adaptive weight in the usual way, with two extra backward passes. Clips are noise
and the LPIPS backbone is random, since neither affects the time. Each variant runs in its own process.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_train.config.component import build_task
from ds_train.config.load import load_config
from ds_train.engine.hardware import peak_memory_gib
from ds_train.engine.ranks import Ranks
from ds_train.main import main as train
from ds_train.models.layers.scoring import frame_distances
from ds_train.models.video_vae import VideoVAE, losses
from ds_train.registry import DATASETS

WINDOW = 4
WINDOWS = 5
"""Each is timed by itself, and the first, with its tuning and compiling, is left out."""

VARIANTS = {
    "plain": [],
    "default": [],
    "compile": ["engine.compile=True"],
    "bf16-true": ["engine.precision=bf16-true"],
    "bf16-true+compile": ["engine.precision=bf16-true", "engine.compile=True"],
    "zero1": ["engine.zero_stage=1"],
    "zero3": ["engine.zero_stage=3"],
    "checkpointing": ["engine.activation_checkpointing=True"],
}


@DATASETS.register_module()
class NoiseClips:
    def __init__(self, num_frames: int, size: int) -> None:
        self.clips = torch.randint(256, (4, num_frames, size, size, 3), dtype=torch.uint8)

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"video": self.clips[index]}


def plain_loss(task: VideoVAE, net: str, video: Tensor) -> Tensor:
    critic = task.nets["discriminator"]
    if net == "discriminator":
        with torch.no_grad():
            fake = task.model(video).video
        return (F.relu(1 - critic(video)).mean() + F.relu(1 + critic(fake)).mean()) / 2
    output = task.model(video)
    error = (output.video - video).abs().mean()
    if "perceptual" in task.helpers:
        error = error + frame_distances(task.helpers["perceptual"], video, output.video).mean()
    terms = error * video[0, :, 0].numel(), -critic(output.video).mean()
    last = task.model.decoder.conv_out.weight
    norms = [torch.autograd.grad(term, last, retain_graph=True)[0].norm() for term in terms]
    others = 1e-6 * losses.kl_divergence(output.posterior) + 0.1 * losses.wavelet_error(output)
    return terms[0] + 0.5 * norms[0] / (norms[1] + 1e-6) * terms[1] + others


def run_plain(name: str, options: list[str]) -> tuple[list[float], float]:
    config, device = load_config(name, options), Ranks().device
    torch.backends.cudnn.benchmark = True
    task, clips = build_task(config.task)[0], config.data.train.build()
    assert isinstance(task, VideoVAE)
    for module in [*task.nets.values(), *task.helpers.values()]:
        module.to(device)
    optimizers = {net: torch.optim.AdamW(module.parameters(), 1e-5) for net, module in task.nets.items()}
    live = list(task.model.parameters())
    ema, rates = [each.detach().clone() for each in live], []
    for _ in range(WINDOWS):
        start = time.perf_counter()
        for step in range(WINDOW):
            net = task.active_net(step)
            task.nets["discriminator"].requires_grad_(net == "discriminator")
            video = (clips[step]["video"][None].to(device) / 127.5 - 1).movedim(-1, 1)
            with torch.autocast(device.type, torch.bfloat16, enabled=config.engine.precision == "bf16"):
                loss = plain_loss(task, net, video)
            loss.backward()
            optimizers[net].step()
            optimizers[net].zero_grad()
            if net == "generator":
                with torch.no_grad():
                    torch._foreach_lerp_(ema, live, 0.001)
        loss.item()
        rates.append(WINDOW / (time.perf_counter() - start))
    return rates, peak_memory_gib(device)


def run_ours(name: str, options: list[str]) -> tuple[list[float], float]:
    with tempfile.TemporaryDirectory() as folder:
        if train([name, "--work-dir", folder, "--cfg-options", *options]):
            raise SystemExit(1)
        lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return [line["perf/samples_per_s"] for line in lines], lines[-1]["perf/peak_memory_gib"]


def common_options(name: str, scratch: Path) -> list[str]:
    config = load_config(name)
    clip = config.data.train.arguments
    options = [
        f"data.train=dict(type=NoiseClips, num_frames={clip['num_frames']}, size={clip['size']})",
        *("data.val=None", "evaluation.best=None", "task.lpips_metric=None", "task.disc_start=0"),
        *("data.batch_size=1", "data.num_workers=1", "checkpoint.every=None"),
        *(f"train.length={WINDOW * WINDOWS}", f"logging.every={WINDOW}"),
    ]
    if config.task.arguments["perceptual"]:
        import torchvision

        features = torchvision.models.vgg16().features.state_dict()
        torch.save({f"features.{key}": value for key, value in features.items()}, scratch / "vgg.pth")
        options.append(f"task.perceptual.weights={scratch / 'vgg.pth'}")
    return options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", default="video_vae/wfvae_l")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["plain", "default", "compile"])
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        options = common_options(arguments.config, Path(scratch))
        for variant in arguments.variants:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                run = run_plain if variant == "plain" else run_ours
                rates, memory = process.submit(run, arguments.config, options + VARIANTS[variant]).result()
            results[variant] = statistics.median(rates[1:]), memory
            print(f"{variant}: {' '.join(f'{rate:.2f}' for rate in rates)} clips/s", flush=True)
    print(f"\n{'':20}{'clips/s':>10}{'ratio':>8}{'peak GiB':>10}")
    for variant, (rate, memory) in results.items():
        print(f"{variant:20}{rate:10.2f}{rate / results[arguments.variants[0]][0]:8.2f}{memory:10.1f}")


if __name__ == "__main__":
    main()
