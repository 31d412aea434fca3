"""Test reading, seeking in and writing video files."""

import random

import av
import numpy as np
import pytest
import torch

from ds_train.data import probe, read_frames
from ds_train.data.video_writer import write_video
from ds_train.errors import UserError
from tests.support.videos import BUNNY, COLOURS, FILES, FOLDER, cells, shown_indices


@pytest.mark.parametrize("name", [name for name in FILES if FILES[name]["kind"] == "good"])
def test_frames_are_those_that_a_player_shows(name):
    expected, info = FILES[name], probe(FOLDER / name)
    assert (info.frames, info.width, info.height) == tuple(
        expected[key] for key in ("frames", "display_width", "display_height")
    )
    draw = random.Random(name)
    for indices in [[0], [info.frames - 1], *(draw.choices(range(info.frames), k=4) for _ in range(8))]:
        frames = read_frames(FOLDER / name, indices)
        assert frames.shape == (len(indices), info.height, info.width, 3) and frames.dtype == torch.uint8
        assert shown_indices(frames) == [expected["first_index"] + index for index in indices]
    if name != "gray.mp4":
        assert (cells(frames)[:, 3] - torch.tensor(COLOURS)).abs().max() < (40 if name == "anim.gif" else 8)


@pytest.mark.parametrize("name", [name for name in FILES if FILES[name]["kind"] == "broken"])
def test_a_broken_file_is_named(name):
    with pytest.raises(UserError, match=name):
        read_frames(FOLDER / name, range(96))


@pytest.mark.parametrize("name", ["cockatoo.mp4", "box.mp4"])
def test_seeking_gives_what_decoding_from_the_start_gives(outside_data, name):
    path = outside_data / "footage" / name
    with av.open(path) as container:
        frames = [
            frame.to_ndarray(format="rgb24", threads=1)[::8, ::8].copy()
            for frame in container.decode(video=0)
        ]
    assert probe(path).frames == len(frames)
    for index in [len(frames) - 1, *random.Random(0).sample(range(len(frames)), 5)]:
        assert np.array_equal(read_frames(path, [index], assume_bt709=False)[0, ::8, ::8], frames[index])


@pytest.mark.parametrize("size", [(64, 96), (63, 95)])
def test_a_written_video_reads_back(tmp_path, size):
    frames = read_frames(FOLDER / "h264.mp4", range(7), size=size)
    write_video(tmp_path / "copy.mp4", frames, fps=30000 / 1001)
    assert probe(tmp_path / "copy.mp4").fps == pytest.approx(29.97, abs=0.01)
    assert (cells(read_frames(tmp_path / "copy.mp4", range(7))) - cells(frames)).abs().max() < 8


@pytest.mark.parametrize("name", ["copy.mp4", "copy.mkv", "copy.mov"])
def test_a_written_video_names_its_colours(tmp_path, name):
    write_video(tmp_path / name, read_frames(FOLDER / "h264.mp4", [0]), fps=25)
    with av.open(tmp_path / name) as container:
        frame = next(container.decode(video=0))
    bt709, limited = 1, 1
    assert (frame.colorspace, frame.color_primaries, frame.color_trc) == (bt709,) * 3
    assert frame.color_range == limited


def test_the_same_frames_give_the_same_file(tmp_path):
    """Whatever was left in the memory that the encoder is given. That shows only with enough motion."""
    frames, files = read_frames(BUNNY, range(0, 119, 7), size=(80, 80)), set()
    draw, litter = np.random.default_rng(0), []
    for _ in range(20):
        litter += [draw.bytes(size) for size in draw.integers(100, 3_000_000, 8)]
        draw.shuffle(litter)
        del litter[10:]
        write_video(tmp_path / "copy.mp4", frames, fps=25)
        files.add((tmp_path / "copy.mp4").read_bytes())
    assert len(files) == 1
