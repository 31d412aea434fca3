"""Folders of pictures: their order, their pixels, and what is no video."""

from pathlib import Path

import av
import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ds_train.data import probe, read_frames
from ds_train.data.clips import VideoFolder
from ds_train.data.index import open_recording
from ds_train.data.media.numbering import in_order
from ds_train.errors import Unreadable, UserError
from tests.support.videos import AWKWARD, BUNNY, encode, frame_folder, pattern, shown_indices


def ordered(stems):
    names, warnings = in_order(Path("frames"), sorted(f"{stem}.png" for stem in stems))
    return [name.removesuffix(".png") for name in names], " ".join(warnings)


@pytest.mark.parametrize(
    "stems",
    [
        "cam1.3 cam1.11",
        "cam1.3 cam1.11 cam1.12 cam1.27",
        "1.3 1.7 1.11 1.15",
        "take_2.5 take_2.15 take_2.25",
        "1.25 1.5",
        "1.25 1.5 1.6",
        "t_1.25 t_1.5 t_1.75",
        "frame1.25 frame1.5 frame1.75 frame2.0",
        "t_1.25 t_1.5 t_3.125 t_3.2",
        "cam1.05 cam1.1 cam1.3",
        "2024.1.5 2024.1.15 2024.1.25",
        "1.8 1.9 1.10",
        "time1.00 time1.50 time2.00 time2.50 time4.00",
    ],
)
def test_digits_after_a_point_are_a_count_or_a_fraction(stems):
    assert ordered(stems.split())[0] == stems.split()


@pytest.mark.parametrize(
    ("stems", "message"),
    [
        ("a_1.3 a_1.11 a_1.12", "ambiguous order: a_1.11.png comes before a_1.3.png if"),
        ("cam1.1 cam1.3 cam1.11 cam2.1 cam2.3 cam2.11", "more than one sequence"),
        ("cam1.01 cam1.02 cam1.03 cam2.01 cam2.02 cam2.03", "more than one sequence"),
    ],
)
def test_an_order_that_the_names_do_not_settle_is_refused(stems, message):
    with pytest.raises(Unreadable, match=message):
        ordered(stems.split())


@given(
    st.sampled_from(["cam1.{count}", "f_{count:04}", "{time}", "t_{time:.3f}", "cam2_{time}"]),
    st.integers(0, 200),
    st.integers(1, 30),
    st.integers(6, 40),
    st.sampled_from([4, 25, 30]),
)
def test_evenly_numbered_frames_keep_their_order_and_have_no_gap(name, first, step, count, fps):
    stems = [name.format(count=n, time=round(n / fps, 4)) for n in range(first, first + step * count, step)]
    assert ordered(stems) == (stems, "")


@pytest.mark.parametrize(
    ("stems", "gaps"),
    [
        ("0 5 10 30 35", "15 to 25 between 10.png and 30.png"),
        ("f1_cam0 f2_cam0 f3_cam0 f5_cam0", "4 between f3_cam0.png and f5_cam0.png"),
        ("0.5 0.75 1.0 2.0 2.25", "between 1.0.png and 2.0.png"),
        ("0.500 0.750 2.000 2.250", "between 0.750.png and 2.000.png"),
        ("12-00-58 12-00-59 12-01-00 12-01-01", ""),
    ],
)
def test_gaps_are_named(stems, gaps):
    assert ordered(stems.split())[1].partition(": ")[2] == gaps


@pytest.mark.parametrize("mode", ["RGB", "L", "I;16"])
@pytest.mark.parametrize("ending", ["tif", "png"])
def test_pictures_are_turned_once(tmp_path, ending, mode):
    """By the Exif standard, each tag says where the stored first row and first column are shown."""
    upright = pattern(7)[..., 1]
    flips = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    for tag, stored in enumerate(flips + [flipped.T for flipped in flips], 1):
        image = (
            Image.fromarray(stored * np.uint16(257))
            if mode == "I;16"
            else Image.fromarray(stored).convert(mode)
        )
        (exif := Image.Exif())[274] = tag
        image.save(tmp_path / f"{tag}.{ending}", exif=exif)
    assert (read_frames(tmp_path, range(8))[..., 0].numpy() == upright).all()


def test_a_sideways_tiff_has_its_upright_size():
    info = probe(AWKWARD / "tiff_orientation/frames")
    assert (info.width, info.height) == (32, 64)


def test_transparent_pictures_lie_over_black(tmp_path):
    rgba = Image.fromarray(np.uint8([[[0, 255, 0, 0], [90, 90, 90, 255]]]))
    palette = Image.fromarray(np.uint8([[0, 1]]))
    palette.putpalette([0, 255, 0, 90, 90, 90])
    rgba.save(tmp_path / "0.png")
    rgba.save(tmp_path / "1.tif")
    rgba.save(tmp_path / "2.webp", lossless=True, exact=True)
    rgba.convert("LA").save(tmp_path / "3.png")
    rgba.convert("RGB").save(tmp_path / "4.png", transparency=(0, 255, 0))
    palette.save(tmp_path / "5.png", transparency=0)
    Image.fromarray(np.uint16([[65535, 90 * 257]])).save(tmp_path / "6.png", transparency=65535)
    Image.fromarray(np.uint8([[[255, 0, 0, 0], [180, 180, 180, 128]]])).save(tmp_path / "7.png")
    assert read_frames(tmp_path, range(8)).tolist() == [[[[0, 0, 0], [90, 90, 90]]]] * 8


@pytest.mark.parametrize(("alpha", "shown"), [([0, 255], [0, 90]), ([0, 0], [90, 90])])
def test_an_arrays_fourth_channel_is_alpha_unless_it_is_empty(tmp_path, alpha, shown):
    frames = np.full((3, 5, 2, 4), 90, np.uint8)
    frames[..., 3] = alpha
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["frames"] = frames
    assert probe(tmp_path / "a.h5").frames == 3
    assert read_frames(tmp_path / "a.h5", [1])[0, 0, :, 0].tolist() == shown


def test_a_picture_that_is_overwritten_during_a_job_is_not_stretched(tmp_path):
    dataset = VideoFolder(frame_folder(tmp_path, 2), 2, size=(64, 96))
    Image.new("RGB", (20, 40), "white").save(tmp_path / "1.png")
    assert dataset[0]["video"][1, 0, :, 0].tolist() == [0] * 32 + [255] * 32 + [0] * 32


def photos(folder, name, sizes):
    folder.mkdir()
    for number in range(15):
        scene = Image.fromarray(np.random.default_rng(number).integers(0, 256, (3, 4, 3), np.uint8))
        scene.resize(sizes[number % len(sizes)]).save(folder / name.format(number + 1))


@pytest.mark.parametrize(
    ("name", "sizes", "used", "words"),
    [
        ("IMG_{:04}.jpg", [(64, 48), (48, 64), (32, 24)], False, "holds pictures of 3 sizes"),
        ("IMG_{:04}.jpg", [(64, 48)], False, "holds unrelated photos"),
        ("DSCF{:04}.JPG", [(64, 48)], False, "holds unrelated photos"),
        ("frame_{}.jpg", [(64, 48)], True, "is used as one video, though"),
    ],
)
def test_unrelated_photos_are_no_video(tmp_path, caplog, name, sizes, used, words):
    photos(tmp_path / "holiday", name, sizes)
    encode(tmp_path / "a.mp4", 3)
    assert VideoFolder(tmp_path, 3).names() == ["a.mp4", *["holiday"] * used]
    assert f"holiday {words}" in caplog.text


def test_a_cameras_time_lapse_is_a_video(tmp_path):
    for number, frame in enumerate(read_frames(BUNNY, range(0, 130, 12), size=(36, 64))):
        Image.fromarray(frame.numpy()).save(tmp_path / f"IMG_{number:04}.jpg")
    assert open_recording(tmp_path).warnings == []


def test_every_file_that_may_hold_footage_is_used_or_named(tmp_path, caplog):
    for name in ("1", "2"):
        encode(tmp_path / f"videos/{name}.mp4", 3)
    frame_folder(tmp_path / "videos", 2, "thumb{}.jpg")
    frame_folder(tmp_path / "frames", 3)
    loose = ["cat.png", "dog.JPG", "raw.heic", "frames/cover.png", "frames/depth.exr"]
    for name in [*loose, "notes.txt"]:
        (tmp_path / name).touch()
    assert VideoFolder(tmp_path, 3).names() == ["frames", "videos/1.mp4", "videos/2.mp4"]
    assert all(Path(name).name in caplog.text for name in [*loose, "thumb0.jpg", "thumb1.jpg"])
    assert "notes.txt" not in caplog.text


def test_a_folder_of_loose_pictures_is_refused_with_their_names(tmp_path):
    (tmp_path / "cat.png").touch()
    with pytest.raises(UserError, match=r"cat\.png is a picture of no numbered sequence"):
        VideoFolder(tmp_path)


@pytest.mark.parametrize(("scale", "dark"), [(16, True), (257, False)])
def test_twelve_bits_in_16_bit_colour_are_named(tmp_path, scale, dark):
    for index in range(2):
        encoder = av.CodecContext.create("png", "w")
        encoder.width, encoder.height, encoder.pix_fmt = 96, 64, "rgb48be"
        frame = av.VideoFrame.from_ndarray(pattern(index) * np.uint16(scale), "rgb48be")
        (tmp_path / f"{index}.png").write_bytes(bytes((encoder.encode(frame) + encoder.encode(None))[0]))
    assert ["nearly black" in warning for warning in open_recording(tmp_path).warnings] == [True] * dark


def test_the_public_readers_take_a_folder(tmp_path):
    assert probe(frame_folder(tmp_path)).frames == 12
    assert shown_indices(read_frames(tmp_path, [11, 2], size=(32, 48))) == [11, 2]
    levels = read_frames(AWKWARD / "frame_order_after_dot/frames", range(13))[:, 0, 0, 0]
    assert levels.tolist() == list(range(1, 26, 2))
