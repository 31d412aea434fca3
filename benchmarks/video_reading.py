"""Compares the clip reader with the usual recipe: decord at native size, then a float resize.

    python benchmarks/video_reading.py [--source VIDEO] [--parts speed memory length start]

Clips are 17 frames at stride 2, of 256x256, from 1080p H.264 in x264's default GOP structure. Without
--source the video is the shipped clip, scaled up and with grain, so that it has a camera's bit rate.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
import psutil
import torch
from usual_reader import read_usually

from ds_train import cli
from ds_train.data.clips import VideoFolder
from ds_train.data.loader import load_batches
from ds_train.data.media.video import indexed_video
from ds_train.data.order import TrainingOrder, seed_host
from ds_train.data.video_writer import write_video

SHIPPED = Path(__file__).parents[1] / "ds_configs/footage/bigbuckbunny_256p.mp4"
FRAMES, STRIDE, SIZE = 17, 2, 256
LENGTH = 250


def make_1080p(source: Path, path: Path) -> None:
    """Write LENGTH frames of `source` at 1080p. Grain is added to the shipped clip."""
    video, noise = indexed_video(source), np.random.default_rng(0)
    grains = noise.normal(0, 3, (7, 1080, 1920, 1)).astype(np.int16) * (source == SHIPPED)
    pictures = itertools.chain.from_iterable(video.stream((1080, 1920)) for _ in itertools.count())
    frames = (
        (picture + grains[number % 7]).clip(0, 255).astype(np.uint8)
        for number, picture in enumerate(itertools.islice(pictures, LENGTH))
    )
    write_video(path, frames, 25, options={"crf": "23", "preset": "fast", "x264-params": "sliced-threads=0"})
    print(f"The 1080p file has {path.stat().st_size * 8 / (LENGTH / 25) / 1e6:.1f} Mbit/s.")


def repeat(source: Path, path: Path, times: int) -> None:
    """Write a video that plays `source` this many `times`, without encoding it again."""
    with av.open(path, "w") as output:
        for turn in range(times):
            with av.open(source) as container:
                source_stream = container.streams.video[0]
                stream = output.streams.video[0] if turn else output.add_stream_from_template(source_stream)
                for packet in container.demux(source_stream):
                    if packet.pts is not None and packet.dts is not None:
                        packet.pts += turn * source_stream.duration
                        packet.dts += turn * source_stream.duration
                        packet.stream = stream
                        output.mux(packet)


def clips(root: Path, **settings: object) -> VideoFolder:
    return VideoFolder(root, num_frames=FRAMES, stride=STRIDE, size=SIZE, **settings)


def our_reader(root: Path) -> Callable[[float], object]:
    """Return a function that reads the clip at a given fraction of the video's length."""
    dataset = clips(root, clip_step=1)
    return lambda position: dataset[int(position * len(dataset))]


def usual_reader(path: Path) -> Callable[[float], object]:
    return lambda position: read_usually(path, position, FRAMES, STRIDE, SIZE)


def cpu_times(readers: dict[str, Callable[[float], object]], positions: list[float]) -> dict[str, float]:
    """Return each reader's mean CPU milliseconds per clip, over all threads.

    The readers take turns, so that a change in the machine's speed affects them all alike.
    """
    durations: dict[str, list[float]] = {name: [] for name in readers}
    for position, (name, read) in itertools.product([0.0, *positions], readers.items()):
        seed_host(0)
        start = time.process_time()
        read(position)
        durations[name].append(1000 * (time.process_time() - start))
    return {name: statistics.fmean(times[1:]) for name, times in durations.items()}


def speed(video: Path, folder: Path) -> None:
    """Compare the CPU time per clip of the usual recipe, our reader, and our reader after `prepare`."""
    cli.main(["prepare", str(video), str(folder / "prepared")])
    readers = {
        "usual recipe": usual_reader(video),
        "ours": our_reader(video),
        "ours, prepared": our_reader(folder / "prepared"),
    }
    times = cpu_times(readers, [(number + 0.5) / 16 for number in range(16)])
    for name, milliseconds in times.items():
        speedup = times["usual recipe"] / milliseconds
        print(f"{name:16} {milliseconds:7.1f} ms of CPU per clip, {speedup:5.1f} times less")


def length(video: Path, folder: Path) -> None:
    """Compare the time to read a clip from ten seconds of video and from one hour."""
    repeat(video, hour := folder / "hour.mp4", 360)
    start = time.perf_counter()
    long = clips(hour, clip_step=1)
    print(
        f"Indexing one hour ({hour.stat().st_size / 1e9:.1f} GB) takes {time.perf_counter() - start:.1f} s."
    )
    short = clips(video, clip_step=1)
    readers = {  # Both read the same frames of the content.
        "ten seconds": lambda position: short[int(position * len(short))],
        "one hour": lambda position: long[int(position * 360) * LENGTH + int(position * len(short))],
    }
    times = cpu_times(readers, [(number + 0.5) / 16 for number in range(16)])
    print(", ".join(f"{name}: {milliseconds:.0f} ms" for name, milliseconds in times.items()), end=", ")
    print(f"a ratio of {times['one hour'] / times['ten seconds']:.2f}")
    hour.unlink()


def memory(video: Path, _: Path) -> None:
    """Print a loader worker's peak memory over 1,000 clips, to show whether it grows."""
    dataset, levels = clips(video, clip_step=1), []
    order = TrainingOrder(len(dataset), 1, 1, seed=0).micro_batches(range(2010), rank=0, ranks=1)
    for _ in itertools.islice(load_batches(dataset, order, workers=1, device=torch.device("cpu")), 1000):
        levels.append(psutil.Process().children()[-1].memory_info().rss / 2**20)
    peaks = ", ".join(f"{max(levels[first : first + 200]):.0f}" for first in range(0, 1000, 200))
    print(f"A worker's peak resident MiB in each 200 of 1,000 clips: {peaks}")


def start(_: Path, folder: Path) -> None:
    """Time how long a data set of many files takes to open, without and with a cached index.

    The files are links to one small video, since a start with a cached index never opens them.
    """
    write_video(small := folder / "small.mp4", indexed_video(SHIPPED).stream((64, 112)), 25)
    for count in (2_500, 5_000, 10_000):
        for number in range(count):
            (path := folder / f"{count}/{number % 100}/{number}.mp4").parent.mkdir(
                parents=True, exist_ok=True
            )
            path.hardlink_to(small)
        moments = [time.perf_counter()]
        for _ in range(2):
            clips(folder / str(count))
            moments.append(time.perf_counter())
        cold, warm = np.diff(moments)
        print(f"{count:6,} files: {cold:5.1f} s with a cold index, {warm:.2f} s with a warm one")


def main() -> None:
    parts = {part.__name__: part for part in (speed, length, memory, start)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--source", type=Path, default=SHIPPED)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # As in a loader worker.
    with tempfile.TemporaryDirectory() as name:
        os.environ["DS_TRAIN_CACHE"] = name
        make_1080p(arguments.source, video := Path(name, "video.mp4"))
        for part in arguments.parts:
            parts[part](video, Path(name))


if __name__ == "__main__":
    main()
