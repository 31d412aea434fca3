"""List files, frame folders and HDF5 arrays, through the same clip interface as videos."""

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from ds_train.data import probe
from ds_train.data.clips import VideoFolder
from ds_train.data.finding import find_recordings
from ds_train.data.index import load_index
from ds_train.errors import UserError
from tests.support.videos import encode, frame_folder, pattern, shown_indices

FRAMES = np.stack([pattern(index) for index in range(12)])


def held_out(root, **settings):
    return VideoFolder(root, **dict(num_frames=6, stride=2, size=(64, 96), training=False) | settings)


def array_file(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="lzf")
    return path


def test_all_kinds_of_recording_mix_in_one_folder(tmp_path):
    encode(tmp_path / "a.mp4", 12)
    frame_folder(tmp_path / "b/take 1")
    frame_folder(tmp_path / "c", name="Frame_{:03}.JPG")
    array_file(tmp_path / "d.H5", frames=FRAMES, depth=FRAMES[..., 0])
    array_file(tmp_path / "e.hdf5", clip=FRAMES.transpose(0, 3, 1, 2))
    Image.fromarray(FRAMES[0]).save(tmp_path / "b/take 1/cover.png")
    (tmp_path / "b/take 1/._3.png").write_bytes(b"sidecar")
    dataset = held_out(tmp_path)
    assert dataset.names() == ["a.mp4", "b/take 1", "c", "d.H5", "e.hdf5"]
    assert [shown_indices(sample["video"]) for sample in dataset] == [[0, 2, 4, 6, 8, 10]] * 5
    for lossless in (1, 3, 4):
        assert torch.equal(dataset[lossless]["video"], torch.from_numpy(FRAMES[:12:2]))


def test_sixteen_bit_grey_frames_keep_their_brightness(tmp_path):
    for index in range(2):
        Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save(tmp_path / f"{index}.png")
    assert VideoFolder(tmp_path, 2, size=8)[0]["video"].unique().tolist() == [100]


def test_frames_without_a_rate_need_one_to_be_sampled_by_rate(tmp_path):
    with pytest.raises(UserError, match=r"has no frame rate\. Set source_fps"):
        held_out(frame_folder(tmp_path), stride=1, fps=15)
    clip = held_out(tmp_path, stride=1, fps=15, source_fps=30)[0]["video"]
    assert shown_indices(clip) == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda at: frame_folder(frame_folder(at, name="l{}.png"), name="r{}.png"), "more than one sequence"),
        (lambda at: frame_folder(frame_folder(at), 1, name="{}.jpg"), "one frame twice"),
        (lambda at: array_file(at / "a.h5", frames=FRAMES / 255), "holds float64"),
        (lambda at: array_file(at / "a.h5", left=FRAMES, right=FRAMES), r"several arrays \(left, right\)"),
        (lambda at: (at / "a.h5").write_text("text"), "cannot be read as HDF5"),
    ],
)
def test_an_ambiguous_recording_is_explained(tmp_path, make, message):
    make(tmp_path)
    with pytest.raises(UserError, match=message):
        held_out(tmp_path)


@pytest.fixture
def listed(tmp_path):
    for name in ("a.mp4", "My clips/b, take 2.MOV", "unlisted.mp4"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    frame_folder(tmp_path / "frames", 2)

    def names(text, encoding="utf-8"):
        (tmp_path / "list.TXT").write_bytes(text.format(tmp_path).encode(encoding))
        return find_recordings(tmp_path / "list.TXT")

    return names


@pytest.mark.parametrize(
    "text",
    [
        "a.mp4\nMy clips/b, take 2.MOV\nframes",
        "\ufeffframes/\r\n\r\n  ./a.mp4  \r\nMy clips\\b, take 2.MOV\r\na.mp4\r\n",
        "# Comment\ra.mp4 7\rMy clips/b, take 2.MOV 12\rframes 2 0\r",
        'Our clips\n\npath,label\na.mp4,7\n,\n"My clips/b, take 2.MOV",12\nframes,0\n',
        "label;path\n7;{0}/a.mp4\n12;{0}/My clips/b, take 2.MOV\n0;frames\n",
        "a.mp4\tA dog, running.\nMy clips/b, take 2.MOV\tA cat\nframes\tA bird\n",
        "file 'a.mp4'\n'My clips/b, take 2.MOV'\n\"frames\"\n",
    ],
)
def test_a_list_file_as_people_write_it(listed, text):
    assert listed(text) == ["My clips/b, take 2.MOV", "a.mp4", "frames"]


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("a.mp4", "utf-16", "is not UTF-8 text"),
        ("a.mp4", "utf-16-le", "line 1, is not a path"),
        ("frames\na.mp4,unlisted.mp4", "utf-8", "line 2, names both a.mp4 and unlisted.mp4"),
        ("path,label\n", "utf-8", "names no recording"),
    ],
)
def test_an_unclear_list_file_is_refused(listed, text, encoding, message):
    with pytest.raises(UserError, match=message):
        listed(text, encoding)


def test_a_listed_file_that_is_missing_is_named(tmp_path, caplog):
    encode(tmp_path / "a.mp4", 12)
    (tmp_path / "list.csv").write_text("gone.mp4,1\na.mp4,2\n")
    assert held_out(tmp_path / "list.csv").names() == ["a.mp4"]
    assert "gone.mp4 does not exist." in caplog.text


@pytest.mark.parametrize(
    ("top", "missing"),
    [
        ("gone\nlost", ["gone", "lost"]),
        ("path,label\ngone", ["gone"]),
        ("Our clips\n\nvideo_path;class\ntake 1", ["take 1"]),
        ("walks/gone\n", ["walks/gone"]),
        ("walks/gone,video", ["walks/gone,video"]),
        ("gone.mjpeg\n", ["gone.mjpeg"]),
        ("Our clips\nName\tLabel", []),
    ],
)
def test_missing_files_at_the_top_of_a_list_are_no_title(listed, top, missing):
    assert listed(f"{top}\na.mp4\nframes\n") == sorted(["a.mp4", "frames", *missing])


def test_what_is_taken_for_a_title_is_named(listed, caplog):
    assert listed("Exported 01/02/2024\na.mp4\n") == ["a.mp4"]
    assert "Line 1, 'Exported 01/02/2024', names no file" in caplog.text
    assert listed("clips\nframes\n") == ["frames"] and "Line 1, 'clips', names no file" in caplog.text


def test_a_listed_file_may_have_any_ending(tmp_path, listed):
    (tmp_path / "raw.264").touch()
    assert listed("raw.264,1\na.mp4,2\n") == ["a.mp4", "raw.264"]


def test_two_spellings_of_a_listed_path_are_one_recording(tmp_path):
    encode(tmp_path / "v/a.mp4", 3)
    (tmp_path / "list.txt").write_text("v/../v/a.mp4\nv/a.mp4\n")
    assert find_recordings(tmp_path / "list.txt") == ["v/a.mp4"]


@pytest.mark.parametrize(
    ("name", "is_one"),
    [
        *[(name, False) for name in ("vid{}_frame{}", "clip{}_{}", "{1}_cam{0}", "take1_cam{}_frame{}")],
        *[(name, True) for name in ("2024-05-01T12-{}-{}", "{}.{}", "12h{}m{}s", "vid7_frame{}{}")],
    ],
)
def test_pictures_of_several_videos_are_not_joined(tmp_path, name, is_one):
    for index in range(12):
        Image.fromarray(pattern(index)).save(tmp_path / f"{name.format(*divmod(index, 4))}.png")
    if is_one:
        assert shown_indices(VideoFolder(tmp_path, 12, size=(64, 96))[0]["video"]) == list(range(12))
    else:
        with pytest.raises(UserError, match="more than one sequence"):
            VideoFolder(tmp_path, 2)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pictures_of_unknown_range_are_refused(tmp_path, dtype):
    for index in range(2):
        Image.fromarray(np.ones((8, 8), dtype)).save(tmp_path / f"{index}.tif")
    with pytest.raises(UserError, match="32-bit pixels"):
        VideoFolder(tmp_path, 2)


def test_frames_may_be_a_link_to_another_file(tmp_path):
    with h5py.File(tmp_path / "store.bin", "w") as store, h5py.File(tmp_path / "a.h5", "w") as file:
        store["camera/rgb"] = np.stack([pattern(index) for index in range(3)])
        file["frames"] = h5py.ExternalLink("store.bin", "camera/rgb")
    assert shown_indices(VideoFolder(tmp_path, 3, size=(64, 96))[0]["video"]) == [0, 1, 2]


@pytest.mark.parametrize(
    "name", [lambda n: 100 + n / 4, lambda n: n / 25, lambda n: f"{n / 25:.3f}", lambda n: f"shot1.{n}"]
)
def test_frames_may_be_named_by_their_time(tmp_path, name):
    for index in range(12):
        Image.fromarray(pattern(index)).save(tmp_path / f"{name(index)}.png")
    assert shown_indices(VideoFolder(tmp_path, 12, size=(64, 128))[0]["video"]) == list(range(12))


def test_pictures_that_were_overwritten_are_measured_again(tmp_path):
    VideoFolder(frame_folder(tmp_path), 2)
    assert probe(tmp_path).width == 96
    Image.new("RGB", (30, 50)).save(tmp_path / "7.png")
    assert "2 sizes" in load_index(tmp_path, find_recordings(tmp_path))[0].problem
    for path in tmp_path.glob("*.png"):
        Image.new("RGB", (30, 50)).save(path)
    (entry,) = load_index(tmp_path, find_recordings(tmp_path))
    assert (
        entry.recording(tmp_path).info.size_with_short_side(None)
        == probe(tmp_path).size_with_short_side(None)
        == (50, 30)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(fps=5, random_stride=True), "no stride to draw"),
        (dict(num_frames=6, scene_length=4), "4 frames in a row within span and scene_length, of 12"),
    ],
)
def test_options_that_do_not_go_together_are_named(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        VideoFolder(frame_folder(tmp_path), **options)
