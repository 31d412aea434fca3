"""Videos are read as a player shows them: their colours, crop, fields, transparency, sizes and ends."""

import random
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from ds_train.data import probe, read_frames
from ds_train.data.clips import VideoFolder
from ds_train.data.index import open_recording
from ds_train.errors import Unreadable
from ds_train.models.detection.data.datasets import ActionVideos
from tests.support.videos import AWKWARD, encode, pattern, shown_indices

RED_BY_709, RED_BY_601 = pytest.approx([255, 0, 0], abs=2), pytest.approx([233, 0, 2], abs=2)


def untagged_red(path, width=1280, height=720):
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", 25, {"preset": "ultrafast"}, width=width, height=height)
        planes = np.broadcast_to(np.uint8([63, 102, 240])[:, None, None], (3, height, width)).copy()
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv444p")) + stream.encode(None))
    return path


@pytest.mark.parametrize(
    ("width", "height", "red"),
    [(1280, 16, RED_BY_709), (16, 578, RED_BY_709), (1278, 576, RED_BY_601)],
)
def test_untagged_video_is_bt709_from_hd_on(tmp_path, width, height, red):
    path = untagged_red(tmp_path / "red.mp4", width, height)
    assert read_frames(path, [0])[0, 4, 4].tolist() == red
    assert read_frames(path, [0], assume_bt709=False)[0, 4, 4].tolist() == RED_BY_601


@pytest.mark.parametrize(("told", "red"), [({}, RED_BY_709), ({"assume_bt709": False}, RED_BY_601)])
def test_every_reader_takes_untagged_hd_alike(tmp_path, told, red):
    path = untagged_red(tmp_path / "red.mp4", height=64)
    (tmp_path / "labels.csv").write_text("video,start,end,label\nred.mp4,0,0.04,still\n")
    actions = ActionVideos(ann_file=tmp_path / "labels.csv", data_path=path, size=8, resize_length=1, **told)
    for frames in (
        VideoFolder(path, 1, size=8, **told)[0]["video"],
        VideoFolder(path, 1, size=8, backend="decord", **told)[0]["video"],
        open_recording(path, **told).read([0]),
        actions[0]["inputs"],
    ):
        assert frames[0, 4, 4].tolist() == red


@pytest.mark.parametrize("name", ["untagged_hd", "untagged_wide_hd"])
def test_untagged_colour_bars_match_their_source(name):
    truth = np.asarray(Image.open(AWKWARD / name / "truth.png").convert("RGB"), dtype=int)[100]
    flat = (truth == np.roll(truth, 16, axis=0)).all(axis=1) & (truth == np.roll(truth, -16, axis=0)).all(
        axis=1
    )
    assert np.abs(read_frames(AWKWARD / name / "in.mp4", [1])[0, 100].numpy() - truth)[flat].max() <= 3


@pytest.mark.parametrize("size", [None, (18, 32)])
def test_a_clean_aperture_hides_the_padding(size):
    frames = read_frames(AWKWARD / "container_crop/in.mov", [0, 9], size=size)
    assert frames.shape[1:3] == (size or (90, 160))
    assert (frames - torch.tensor([255, 0, 0])).abs().max() < 8


def test_a_crop_applies_to_each_stored_edge_before_the_turn(tmp_path):
    stored = np.pad(np.rot90(pattern(5), -1), [(2, 10), (6, 14), (0, 0)], constant_values=77)
    path = encode(tmp_path / "a.mov", [stored], "png", "rgb24", tune=lambda s: s.set_display_rotation(90))
    content = bytearray(path.read_bytes())
    entry = content.rindex(b"png ") - 4
    end = entry + int.from_bytes(content[entry : entry + 4])
    # A clean aperture has a width, a height and two offsets from the centre, each as a ratio.
    content[end:end] = struct.pack(">I4s8i", 40, b"clap", 64, 1, 96, 1, -4, 1, -4, 1)
    for box in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"png "):
        place = content.rindex(box) - 4
        content[place : place + 4] = (int.from_bytes(content[place : place + 4]) + 40).to_bytes(4)
    path.write_bytes(content)
    assert np.array_equal(read_frames(path, [0])[0], pattern(5))


def woven(count):
    """A bar that moves between the two fields of each frame, beside thin lines that stay still."""
    frames = np.zeros((count, 64, 128, 3), np.uint8)
    frames[:, ::4, 112:] = 255
    for field in range(2 * count):
        frames[field // 2, field % 2 :: 2, 3 * field : 3 * field + 16] = 255
    return frames


def combing(frames):
    return frames[:, :, :104].float().diff(dim=1).abs().mean(dim=(1, 2, 3))


def top_field_first(stream):
    stream.codec_context.field_order = 2


INTERLACED = {
    "h264.mp4": {"x264-params": "tff=1:keyint=5", "crf": 8},
    "h264.ts": {"x264-params": "bff=1:keyint=5:open-gop=1", "crf": 8},
    "mpeg2.mpg": dict(codec="mpeg2video", flags="+ildct+ilme", g=6, bf=2, b=10**7),
    "container_only.mkv": dict(crf=8, g=5, tune=top_field_first),
}


@pytest.mark.parametrize("name", INTERLACED)
def test_flagged_video_is_deinterlaced_alike_however_a_frame_is_reached(tmp_path, name):
    path = encode(tmp_path / name, woven(14), **INTERLACED[name])
    whole = read_frames(path, range(14))
    assert combing(torch.from_numpy(woven(14))).min() > 12 and combing(whole).max() < 1.5
    assert whole[1:, 8:56:4, 120].min() > 200 and whole[1:, 10:56:4, 120].max() < 50
    draw = random.Random(0)
    for indices in [*([index] for index in range(14)), *(draw.choices(range(14), k=3) for _ in range(4))]:
        assert torch.equal(read_frames(path, indices), whole[indices])


def test_video_that_is_not_flagged_keeps_its_lines(tmp_path):
    assert np.array_equal(
        read_frames(encode(tmp_path / "a.mov", woven(3), "png", "rgb24"), range(3)), woven(3)
    )


def joined(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def test_a_stream_may_turn_interlaced_midway(tmp_path):
    plain = encode(tmp_path / "a.ts", [woven(1)[0] * 0] * 6, "mpeg2video")
    path = joined(tmp_path / "c.ts", plain, encode(tmp_path / "b.ts", woven(8), **INTERLACED["mpeg2.mpg"]))
    whole = read_frames(path, range(probe(path).frames))
    assert combing(whole).max() < 1.5
    assert all(torch.equal(read_frames(path, [index])[0], frame) for index, frame in enumerate(whole))


@pytest.mark.parametrize(
    "name", ["container_crop/in.mov", "interlaced/in.mp4", "size_change_in_stream/in.ts"]
)
def test_decord_leaves_to_pyav_what_it_would_misread(name, caplog):
    ours, theirs = (
        VideoFolder(AWKWARD / name, 5, size=48, backend=backend, training=False)[-1]["video"]
        for backend in ("pyav", "decord")
    )
    assert torch.equal(ours, theirs) and "so PyAV reads them" in caplog.text


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        ("png.mov", "png", "rgba"),
        ("qtrle.mov", "qtrle", "argb"),
        ("prores.mov", "prores_ks", "yuva444p10le"),
        ("ffv1.mkv", "ffv1", "yuva420p"),
        ("vp9.webm", "libvpx-vp9", "yuva420p"),
    ],
)
def test_transparent_video_lies_over_black(tmp_path, name, codec, pix_fmt):
    picture = (
        np.uint8([[[0, 255, 0, 0], [200, 100, 40, 128], [200, 100, 40, 255]]]).repeat(32, 0).repeat(32, 1)
    )
    path = encode(tmp_path / name, [picture] * 6, codec, pix_fmt, g=2)
    for size, step in [(None, 32), ((8, 24), 8)]:
        shown = read_frames(path, [5], size=size)[0, 4, step // 2 :: step]
        assert (shown - torch.tensor([[0, 0, 0], [100, 50, 20], [200, 100, 40]])).abs().max() < 6


def test_a_transparent_gif_lies_over_black(tmp_path):
    picture = Image.fromarray(np.uint8([[0, 1]] * 2).repeat(8, 0).repeat(8, 1))
    picture.putpalette([0, 255, 0, 200, 100, 40])
    picture.save(tmp_path / "a.gif", transparency=0)
    assert read_frames(tmp_path / "a.gif", [0])[0, 0, ::8].tolist() == [[0, 0, 0], [200, 100, 40]]


def test_the_unused_fourth_byte_of_a_raw_avi_hides_nothing(tmp_path):
    path = encode(tmp_path / "a.avi", [np.pad(pattern(3), [(0, 0), (0, 0), (0, 1)])], "rawvideo", "bgra")
    assert np.array_equal(read_frames(path, [0])[0], pattern(3))


def white(height, width):
    return [np.full((height, width, 3), 255, np.uint8)] * 6


def white_extent(frame):
    lit = frame[..., 1] > 128
    return int(lit.any(dim=1).sum()), int(lit.any(dim=0).sum())


def spliced(path, *parts):
    """Put the packets of several files into one, as a recorder of video calls does."""
    with av.open(path, "w") as output:
        count = 0
        for part in parts:
            with av.open(part) as source:
                given = source.streams.video[0]
                stream = output.streams.video[0] if count else output.add_stream_from_template(given, True)
                for packet in (packet for packet in source.demux() if packet.size):
                    packet.stream, packet.time_base, packet.duration = stream, Fraction(1, 25), 1
                    packet.pts = packet.dts = (count := count + 1)
                    output.mux(packet)
    return path


@pytest.mark.parametrize(
    ("ending", "join", "options"),
    [
        ("ts", joined, {}),
        ("hevc", joined, {"codec": "hevc", "x265-params": "log-level=none:pools=1"}),
        ("mp4", spliced, {"bf": 0, "x264-params": "repeat-headers=1"}),
        ("webm", spliced, dict(codec="libvpx")),
        ("webm", spliced, dict(codec="libvpx-vp9")),
        ("avi", spliced, dict(codec="mjpeg", pix_fmt="yuvj420p")),
    ],
)
def test_a_frame_of_another_shape_is_named_and_not_stretched(tmp_path, ending, join, options):
    wide, tall = (
        encode(tmp_path / f"{h}.{ending}", white(h, w), **options) for h, w in [(64, 128), (128, 64)]
    )
    path = join(tmp_path / f"both.{ending}", wide, tall, wide)
    (warning,) = open_recording(path).warnings
    assert "from 128x64 to 64x128 at frame 6, 128x64 at frame 12" in warning
    assert list(map(white_extent, read_frames(path, [0, 8, 17], size=(32, 64)))) == [
        (32, 64),
        (32, 16),
        (32, 64),
    ]


def test_a_change_of_the_pixels_shape_is_a_change_of_size(tmp_path):
    def wide_pixels(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    parts = (
        encode(tmp_path / "a.ts", white(64, 64), tune=wide_pixels),
        encode(tmp_path / "b.ts", white(64, 64)),
    )
    frames = read_frames(joined(tmp_path / "c.ts", *parts), [0, 8])
    assert list(map(white_extent, frames)) == [(64, 128), (64, 64)]


def test_twelve_bits_in_a_16_bit_video_are_named(tmp_path):
    for scale in (16, 257):
        frames = [pattern(index).astype(np.uint16) * scale for index in range(3)]
        warnings = open_recording(encode(tmp_path / f"{scale}.mkv", frames, "ffv1", "gray16le")).warnings
        assert ["nearly black" in warning for warning in warnings] == [True] * (scale == 16)


class Pipe:
    """A file that cannot seek, so that a muxer states no length."""

    def __init__(self, file):
        self.write, self.name = file.write, file.name


@pytest.mark.parametrize(
    ("name", "codec", "muxer"),
    [
        ("a.webm", "libvpx", {}),
        ("a.mkv", "h264", {}),
        ("a.ts", "h264", {}),
        ("a.m2ts", "mpeg2video", {}),
        ("a.mpg", "mpeg2video", {}),
        ("a.h264", "h264", {}),
        ("a.flv", "h264", {}),
        ("a.avi", "mpeg4", {}),
        ("a.y4m", "rawvideo", {}),
        ("a.ogv", "libvpx", {"page_duration": "80000"}),
        ("a.mp4", "h264", {"movflags": "frag_every_frame+empty_moov"}),
    ],
)
def test_a_cut_file_that_states_no_length_is_named_and_gives_only_whole_frames(tmp_path, name, codec, muxer):
    noise = np.random.default_rng(0).integers(0, 60, (20, 64, 96, 3))
    with (path := tmp_path / name).open("wb") as file, av.open(Pipe(file), "w", options=muxer) as container:
        stream = container.add_stream(codec, 25, {"g": "8", "b": "1000000"}, width=96, height=64)
        for index in range(20):
            frame = av.VideoFrame.from_ndarray(np.uint8(pattern(index) * 0.75 + noise[index]))
            container.mux(stream.encode(frame.reformat(format="yuv420p", threads=1)))
        container.mux(stream.encode(None))
    whole, content = open_recording(path), path.read_bytes()
    assert (whole.info.frames, whole.warnings) == (20, [])
    frames = whole.read(range(20))
    assert shown_indices(frames) == list(range(20))
    for length in random.Random(0).sample(range(len(content) // 2, len(content) * 9 // 10), 4):
        path.write_bytes(content[:length])
        try:
            cut = open_recording(path)
        except Unreadable as error:  # Each fragment of an MP4 states its length.
            assert name == "a.mp4" and "is cut short" in error.reason
            continue
        assert "ends inside a packet" in cut.warnings[0] and cut.info.frames >= 2
        assert torch.equal(cut.read(range(cut.info.frames)), frames[: cut.info.frames])


def test_a_job_starts_by_naming_what_is_amiss(caplog):
    VideoFolder(AWKWARD, 1, size=8)
    for words in ("in.webm is cut", "5 to 14", "frame_017 (1).png", "nearly black", "72x128 at", "truth.png"):
        assert words in caplog.text
