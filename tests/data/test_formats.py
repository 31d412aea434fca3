"""Containers, codecs and tags beyond the shipped files."""

import itertools
import random
import types

import av
import numpy as np
import pytest
import torch

from ds_train.data import probe, read_frames
from ds_train.data.media import recording
from ds_train.errors import Unreadable
from tests.support.videos import COLOURS, FOLDER, cells, encode, pattern, shown_indices

OPEN_GOP = {"x264-params": "keyint=12:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
RECIPES = {
    **{f"open.{end}": OPEN_GOP for end in ("mp4", "mov", "mkv", "ts", "m2ts", "flv", "avi", "nut", "h264")},
    "refresh.mp4": {"x264-params": "keyint=10:intra-refresh=1"},
    "interlaced.ts": {"x264-params": "keyint=12:interlaced=1"},
    "open_hevc.mkv": dict(codec="hevc", **{"x265-params": "keyint=12:log-level=none:pools=1"}),
    "mpeg2.mpg": dict(codec="mpeg2video", g=9, bf=2, b=10**6),
    "mpeg2.ts": dict(codec="mpeg2video", g=9, bf=2, b=10**6),
    "mpeg4.mkv": dict(codec="mpeg4", g=9, bf=2, b=10**6),
    "wmv2.wmv": dict(codec="wmv2", g=9, b=10**6),
    "vp8.webm": dict(codec="libvpx", g=15, b=10**6, **{"auto-alt-ref": 1, "lag-in-frames": 10}),
    "full_range.avi": dict(codec="mjpeg", pix_fmt="yuvj420p", b=10**7),
    "prores.mov": dict(codec="prores", pix_fmt="yuv422p10le"),
    "ffv1.mkv": dict(codec="ffv1", pix_fmt="yuv444p16le"),
    "rgb.mov": dict(codec="png", pix_fmt="rgb24"),
    "raw.y4m": dict(codec="rawvideo"),
}


def assert_reads(path, expected):
    assert probe(path).frames == len(expected)
    draw = random.Random(0)
    singles = ([index] for index in range(len(expected)))
    for indices in [*singles, *(draw.choices(range(len(expected)), k=5) for _ in range(5))]:
        assert shown_indices(read_frames(path, indices)) == [expected[index] for index in indices]


@pytest.mark.parametrize("name", RECIPES)
def test_every_frame_can_be_reached(tmp_path, name):
    assert_reads(path := encode(tmp_path / name, **RECIPES[name]), range(40))
    assert probe(path).fps == pytest.approx(25, abs=0.1)
    assert (cells(read_frames(path, [20]))[0, 3] - torch.tensor(COLOURS)).abs().max() < 8


@pytest.mark.parametrize("name", ["palette.avi", "palette.mov"])
@pytest.mark.parametrize("change", [None, 6])
def test_a_palette_holds_after_a_seek(tmp_path, name, change):
    with av.open(path := tmp_path / name, "w") as container:
        stream = container.add_stream("rawvideo", rate=25, width=96, height=64, pix_fmt="pal8")
        for index in range(12):
            palette = np.uint8(
                [[255, value, 0, 200 if index >= (change or 12) else 90] for value in range(256)]
            )
            frame = av.VideoFrame.from_ndarray((np.full((64, 96), 9 * index, np.uint8), palette), "pal8")
            container.mux(stream.encode(frame))
    with av.open(path) as container:
        colours = [frame.to_ndarray(format="rgb24")[0, 0].tolist() for frame in container.decode()]
    assert colours[5] == [45, 0, 90]
    assert [read_frames(path, [index])[0, 0, 0].tolist() for index in range(12)] == colours


def test_a_program_stream_with_few_timestamps_keeps_its_rate(tmp_path):
    assert probe(encode(tmp_path / "sparse.mpg", 96, g=8, sc_threshold=0)).fps == pytest.approx(25)


def test_an_avi_that_was_written_to_a_pipe(tmp_path):
    with (
        (path := tmp_path / "piped.avi").open("wb") as file,
        av.open(FOLDER / "mpeg4.avi") as source,
        av.open(types.SimpleNamespace(write=file.write), "w", format="avi") as container,
    ):
        stream = container.add_stream_from_template(source.streams.video[0])
        for packet in itertools.islice(source.demux(), 30):
            packet.stream = stream
            container.mux(packet)
    assert_reads(path, range(30))


def test_a_colour_matrix_that_cannot_be_converted_is_named(tmp_path):
    path = encode(tmp_path / "clip.mp4", 3, **{"x264-params": "colormatrix=YCgCo"})
    with pytest.raises(Unreadable, match="has a colour matrix"):
        probe(path)


def test_recordings_that_were_joined_byte_by_byte(tmp_path):
    parts = [encode(tmp_path / f"{n}.ts", map(pattern, range(n, n + 20)), g=8) for n in (0, 20)]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert_reads(path, range(40))


def test_a_capture_that_begins_between_key_frames(tmp_path):
    whole = encode(tmp_path / "whole.ts", g=10, bf=0, sc_threshold=0)
    with av.open(whole) as container:
        cut = [packet.pos for packet in container.demux(video=0)][4]
    (path := tmp_path / "late.ts").write_bytes(whole.read_bytes()[cut:])
    assert_reads(path, range(10, 40))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_turned_or_mirrored_video_is_upright(tmp_path, quarters, mirrored):
    """The tag says how to turn the stored picture anticlockwise, and then to mirror it."""
    stored = [np.rot90(pattern(n)[:, :: -1 if mirrored else 1], -quarters).copy() for n in range(3)]
    tag = dict(tune=lambda stream: stream.set_display_rotation(90 * quarters, hflip=mirrored))
    assert_reads(path := encode(tmp_path / "phone.mp4", stored, **tag), range(3))
    assert (probe(path).height, probe(path).width) == (64, 96)
    assert shown_indices(read_frames(path, [2], size=(32, 48))) == [2]


@pytest.mark.parametrize(("transfer", "signals"), [(16, (0, 0.38, 0.58, 0.75)), (18, (0, 0.38, 0.75, 1))])
def test_hdr_is_tone_mapped(tmp_path, transfer, signals):
    """By ITU-R BT.2408 these signals are black, a grey card at 26 nits, white at 203 and a light at 1,000."""

    def tag(stream):
        context = stream.codec_context
        context.color_trc, context.color_primaries, context.colorspace = transfer, 9, 9

    picture = np.broadcast_to(np.uint16(np.repeat(signals, 16) * 65535)[None, :, None], (32, 64, 3)).copy()
    path = encode(tmp_path / "hdr.mp4", [picture], pix_fmt="yuv420p10le", tune=tag, crf=1)
    black, grey, white, light = read_frames(path, [0])[0, 16, 8::16, 1].tolist()
    assert black == 0 and grey == pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=2)
    assert 225 < white < light < 255


@pytest.mark.parametrize("name", ["plain.mkv", "mpeg4.avi", "anim.gif", "vp9.webm"])
def test_a_file_that_was_cut_short_is_refused(tmp_path, name):
    content = (FOLDER / name).read_bytes()
    (path := tmp_path / name).write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(Unreadable, match="is cut short"):
        probe(path)


def test_damage_never_passes_for_another_frame(tmp_path):
    path = encode(tmp_path / "damaged.mp4", g=10, sc_threshold=0)
    with av.open(path) as container, path.open("r+b") as file:
        packet = list(container.demux(video=0))[20]
        file.seek(packet.pos)
        file.write(bytes(packet.size))
    assert shown_indices(read_frames(path, [5, 35])) == [5, 35]
    with pytest.raises(Unreadable, match=r"damaged\.mp4 is damaged at or just before frame 22"):
        read_frames(path, [22])


def test_a_frame_that_is_too_large_is_refused_without_decoding(tmp_path):
    (path := tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W9000 H16 F25:1 C420\nFRAME\n")
    with pytest.raises(Unreadable, match="is 9000x16, and the limit is 8192"):
        probe(path)


@pytest.mark.parametrize("name", ["long.mp4", "long.ts"])
def test_a_video_that_is_too_long_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(recording, "MAX_FRAMES", 30)
    with pytest.raises(Unreadable, match="more than 30 frames"):
        probe(encode(tmp_path / name))


def test_a_name_is_never_taken_for_an_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode(tmp_path / "clip.mp4", 3).rename("pipe:12 %d.mp4")
    assert probe("pipe:12 %d.mp4").frames == 3


def test_indices_are_checked_and_a_replaced_file_is_noticed(tmp_path):
    path = encode(tmp_path / "clip.mp4", 5)
    assert read_frames(path, []).shape == (0, 64, 96, 3)
    with pytest.raises(IndexError, match="frames 0 to 4, and no frame 5"):
        read_frames(path, [0, 5])
    with pytest.raises(TypeError, match="a height and a width"):
        read_frames(path, [0], size=32)
    assert shown_indices(read_frames(encode(path, 9), torch.tensor([8]))) == [8]


def test_an_mxf_that_was_cut_between_frames_is_refused(tmp_path):
    path = encode(tmp_path / "whole.mxf", 60, "mpeg2video")
    with av.open(path) as container:
        cut = list(container.demux(video=0))[30].pos
    assert probe(path).frames == 60
    (part := tmp_path / "part.mxf").write_bytes(path.read_bytes()[:cut])
    with pytest.raises(Unreadable, match="is cut short"):
        probe(part)
