"""Held-out footage that is also trained on is refused, and sets that are disjoint never are."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_train.config.load import load_config
from ds_train.config.workload import build_datasets
from ds_train.data import overlap
from ds_train.data.clips import VideoFolder
from ds_train.data.overlap import check_disjoint
from ds_train.errors import UserError
from ds_train.models.reconstruction import RobotScenes, write_scenes
from tests.support.videos import FOLDER, encode, frame_folder, pattern, shown_indices

PLAIN = FOLDER / "h264.mp4"


class Told:
    """A user's data set."""

    def __init__(self, *sources):
        self.sources = lambda: sources


def overlaps(train, val):
    try:
        check_disjoint({"train": train, "val": val})
    except UserError as error:
        return str(error)
    return ""


def clips(root, training, **settings):
    return VideoFolder(root, 3, size=(32, 48), training=training, **settings)


@pytest.fixture
def roots(tmp_path):
    """Two folders with equal names, and other footage."""
    for first, split in enumerate(["train", "val"]):
        encode(tmp_path / split / "a.y4m", map(pattern, [first, 5, 6, 7]), "rawvideo")
        frame_folder(tmp_path / split / "frames", 4)
    shutil.copy(tmp_path / "val/frames/1.png", tmp_path / "val/frames/0.png")
    return tmp_path / "train", tmp_path / "val"


def test_equal_names_and_sizes_are_no_overlap(roots):
    assert not overlaps(clips(roots[0], True), clips(roots[1], False))


@pytest.mark.parametrize(
    ("share", "words"),
    [
        (lambda train, val: (val / "b.y4m").symlink_to(train / "a.y4m"), "b.y4m is training's"),
        (lambda train, val: (val / "b.y4m").hardlink_to(train / "a.y4m"), "b.y4m is training's"),
        (lambda train, val: (train / "more").symlink_to(val), "val/a.y4m is training's"),
        (lambda train, val: shutil.copy(train / "a.y4m", val / "b.y4m"), "b.y4m is a copy of training's"),
        (lambda train, val: shutil.copytree(train / "frames", val / "b"), "b is a copy of training's"),
    ],
)
def test_links_and_copies_are_seen_through(roots, share, words):
    share(*roots)
    message = overlaps(clips(roots[0], True), clips(roots[1], False))
    assert all(part in message for part in (words, "val_share", "span", "data.allow_overlap=True"))


def test_a_folder_within_the_training_root_or_a_list_of_its_files(roots, tmp_path):
    (tmp_path / "val.txt").write_text("val/../train/frames\nval/a.y4m\n")
    assert "val/a.y4m is in both" in overlaps(clips(tmp_path, True), clips(roots[1], False))
    with pytest.raises(UserError, match=r"data\.test overlaps data\.train.*\n.*frames \(frames 0 to 2\)"):
        sets = clips(roots[0], True), clips(roots[1], False), clips(tmp_path / "val.txt", False)
        check_disjoint(dict(zip(["train", "val", "test"], sets, strict=True)))


def test_val_share_must_be_in_both_sets(tmp_path):
    for number in range(8):
        encode(tmp_path / f"{number}.y4m", [pattern(number)] * 3, "rawvideo")
    val = clips(tmp_path, False, val_share=0.5)
    assert not overlaps(clips(tmp_path, True, val_share=0.5), val)
    assert overlaps(clips(tmp_path, True), val)


@pytest.mark.parametrize(
    "settings",
    [
        dict(span=(0, 0.5)),
        dict(span=(0.75, 1)),
        dict(span=(0.74, 1)),
        dict(span=(0.75, 1), fps=10),
        dict(span=(0.7, 1), fps=10),
        dict(clips_per_video=1),
        dict(clips_per_video=2),
        dict(clips_per_video=3),
        dict(clip_step=40, stride=4),
        dict(clip_step=40, stride=3),
        dict(share=0.03),
        dict(scene_length=40, clips_per_video=1),
    ],
)
def test_an_overlap_is_one_of_the_frames_that_are_really_read(settings):
    val = clips(PLAIN, False, **settings)
    shown = {index for sample in val for index in shown_indices(sample["video"])}
    assert bool(overlaps(clips(PLAIN, True, span=(0.5, 0.75)), val)) == bool(shown & set(range(48, 72)))


RANGES = st.lists(st.builds(range, st.integers(0, 30), st.integers(0, 30)), max_size=5)


@given(RANGES, RANGES)
def test_ranges_overlap_when_they_share_a_frame(train, val):
    found = overlaps(*(Told(*((PLAIN, part) for part in parts)) for parts in (train, val)))
    assert bool(found) == bool(set().union(*train) & set().union(*val))


def test_a_users_data_set_takes_part_only_if_it_tells_its_sources(tmp_path):
    assert overlaps(Told(str(PLAIN)), clips(PLAIN, False))
    assert not overlaps([1, 2], clips(PLAIN, False))
    (tmp_path / "a").touch(), (tmp_path / "b").touch()
    assert not overlaps(Told(tmp_path / "a", tmp_path / "gone"), Told(tmp_path / "b", tmp_path / "gone"))


def test_files_of_one_size_are_each_sampled_once_and_never_read_whole(tmp_path, monkeypatch):
    paths, sampled, sample = [tmp_path / str(number) for number in range(200)], [], overlap._sampled_hash
    for path in paths:
        path.write_text(path.name.zfill(8))
    monkeypatch.setattr(overlap, "_sampled_hash", lambda use: sampled.append(use.path) or sample(use))
    monkeypatch.setattr(overlap, "_full_hash", None)
    assert not overlaps(Told(*paths[:100]), Told(*paths[100:])) and sorted(sampled) == sorted(paths)


def test_labelled_videos():
    name = "detection/tiny"
    check_disjoint(build_datasets(load_config(name), ("train", "val")))
    with pytest.raises(UserError, match="is in both"):
        check_disjoint(build_datasets(load_config(name, ["data.val.subset_name=None"]), ("train", "val")))


def test_scenes(tmp_path, caplog):
    for seed, split in enumerate(["train", "val"]):
        write_scenes(tmp_path / split, 1, frames=2, seed=seed, size=(30, 40))
    (tmp_path / "val/scene_00000000/rgb/extra.jpg").touch()
    train, val = (RobotScenes([tmp_path / split]) for split in ("train", "val"))
    assert not overlaps(train, val) and "rgb/extra.jpg are ignored" in caplog.text
    assert overlaps(train, RobotScenes([tmp_path / "val", tmp_path / "train/scene_00000000"]))
