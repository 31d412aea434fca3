"""Features and frames as samples, and where their labels land."""

import json
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import roi_align

from ds_train.errors import Unreadable, UserError
from ds_train.models.detection.data.cutting import random_crop, sliding_windows
from ds_train.models.detection.data.datasets import ActionFeatures, ActionVideos
from ds_train.models.detection.data.features import read_features, resize_features
from ds_train.models.detection.scoring.segments import Segments
from tests.support.actions import entry, feature_set, write_set
from tests.support.videos import encode, frame_folder, shown_indices

ONE = {"a": entry((4.05, 12.0, "run"))}


@given(st.integers(1, 5000), st.integers(1, 900), st.floats(0, 0.99))
def test_windows_cover_every_step_and_none_repeats(steps, size, overlap):
    windows = sliding_windows(steps, size, overlap)
    assert set().union(*windows) == set(range(steps))
    assert {len(window) for window in windows} == {min(size, steps)} and len(set(windows)) == len(windows)


def test_the_windows_that_the_original_gets_wrong():
    assert sliding_windows(1100, 768, 0.25) == [range(768), range(332, 1100)]
    assert sliding_windows(1152, 768, 0.5) == [range(768), range(384, 1152)]


@given(st.integers(20, 200), st.integers(10, 100), st.floats(0, 0.8), st.integers(0, 100))
def test_a_random_stretch_holds_an_action_where_it_was(steps, longest, place, seed):
    torch.manual_seed(seed)
    action = np.array([[place * steps, place * steps + 4]])
    span, kept = random_crop(steps, Segments.of(action, [0]), longest, 0.5, (0.9, 1.0))
    assert len(span) == longest if steps > longest else round(0.9 * steps) <= len(span) <= steps
    assert span.start >= 0 and span.stop <= steps
    np.testing.assert_allclose(kept.times + span.start, action.clip(span.start, span.stop))
    assert np.diff(kept.times) >= 2


@pytest.mark.parametrize("rows", [5, 48, 101, 2500])
def test_resizing_is_torchs_and_torchvisions(rows):
    x = torch.randn(rows, 3)
    linear = F.interpolate(x.T[None].double(), 48, mode="linear")[0].T.float()
    torch.testing.assert_close(resize_features(x, 48, "interpolate"), linear)
    box = torch.tensor([[0, 0, 0, 1, rows]]).half().double()
    aligned = roi_align(x.T.half().double()[None, :, :, None], box, (48, 1), aligned=True)[
        0, :, :, 0
    ].T.float()
    torch.testing.assert_close(resize_features(x, 48, "torchvision_align"), aligned)


def test_every_format_gives_the_same_features(tmp_path):
    x = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
    np.save(tmp_path / "a.npy", x.astype(">f8"))
    np.savez(tmp_path / "a.npz", other=x * 2, feats=x)
    torch.save(torch.tensor(x), tmp_path / "a.pt")
    lines = [",".join(map(repr, row)) for row in x.tolist()]
    texts = {
        "header": ["f0,f1,f2", *lines],
        "bare": lines,
        "pandas": ["0,1,2", *lines],
        "index": [",0,1,2", *(f"{number},{line}" for number, line in enumerate(lines))],
        "german": [
            "Features;;",
            "",
            "a;b;c",
            *(line.replace(",", ";").replace(".", ",") for line in lines),
            ";;",
        ],
        "savetxt": ["# f0 f1 f2", *(line.replace(",", " ") for line in lines)],
    }
    for name, text in texts.items():
        (tmp_path / f"{name}.csv").write_text("\r\n".join(text))
    for path in tmp_path.iterdir():
        assert read_features([path]).equal(torch.tensor(x)), path.name


def test_a_bad_feature_file_is_named_and_runs_nothing(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "a.pkl").write_bytes(pickle.dumps(Trap()))
    np.save(tmp_path / "objects.npy", np.array([Trap()]))
    torch.save(Trap(), tmp_path / "a.pt")
    np.save(tmp_path / "flat.npy", np.zeros(4))
    np.save(tmp_path / "nan.npy", np.full((2, 2), np.nan))
    np.savez(tmp_path / "a.npz", x=np.zeros((2, 2)), y=np.zeros((2, 2)))
    (tmp_path / "empty.npy").touch()
    (tmp_path / "a.csv").write_text("a,b\n1,2\n3\n5,6\n")
    (tmp_path / "gap.csv").write_text("a,b\n,2\n3,4\n")
    reasons = {
        "gap.csv": "line, 2",
        "a.pkl": "is a pickle",
        "objects.npy": "is damaged",
        "a.pt": "is damaged",
        "empty.npy": "is damaged",
    }
    reasons |= {
        "flat.npy": "has the shape",
        "nan.npy": "not finite",
        "a.npz": "no array called feats",
        "a.csv": "line, 3",
    }
    for name, words in reasons.items():
        with pytest.raises(Unreadable, match=f"{name} .*{words}"):
            read_features([tmp_path / name])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "segment", "first_rows", "real", "length"),
    [
        (dict(), (40.5 / 4, 30), [0, 1], 100, 100),
        (dict(offset_frames=8, whole_frames=True), (8, 28), [0, 1], 100, 100),
        (dict(sample_stride=2, pad_length=64), (40.5 / 8, 15), [0, 2], 50, 64),
        (dict(pad_length=50), (40.5 / 8, 15), [0.5, 2.5], 50, 50),
        (dict(resize_length=20), (4.05 / 2, 6), [2, 7], 20, 20),
        (dict(window_size=128), (40.5 / 4, 30), [0, 1], 100, 128),
    ],
)
def test_labels_follow_their_features(tmp_path, settings, segment, first_rows, real, length):
    sample = feature_set(tmp_path, ONE, **settings)[0]
    assert sample["segments"][0].tolist() == pytest.approx(segment)
    assert sample["inputs"][:2, 0].tolist() == pytest.approx(first_rows)
    assert (sample["mask"].sum(), len(sample["inputs"])) == (real, length) and not sample["inputs"][
        real:
    ].any()
    assert sample["excerpt"].clock.seconds(segment[1]) == pytest.approx(12)


def test_training_windows_hold_an_action_and_held_out_ones_cover_all(tmp_path):
    database = ONE | {"b": entry((1, 2, "Ambiguous"))}
    training, held_out = (
        feature_set(tmp_path, database, window_size=40, training=is_training) for is_training in (True, False)
    )
    assert [sample["inputs"][0, 0] for sample in training] == [0]
    assert [sample["inputs"][0, 0] for sample in held_out] == [0, 20, 40, 60] * 2
    assert held_out[3]["excerpt"].span == (24, 40) and held_out.classes == ["run"]
    batch = held_out.collate([held_out[4], held_out[5]])
    assert batch["labels"].tolist() == [[-1], [-1]] and batch["inputs"].shape == (2, 2, 40)


def test_several_folders_are_joined_by_channel(tmp_path):
    (other := tmp_path / "other").mkdir()
    keys = write_set(tmp_path, ONE)
    keys["data_path"] = [keys["data_path"], write_set(other, ONE, stride=8, channels=1)["data_path"]]
    assert ActionFeatures(**keys)[0]["inputs"][11].tolist() == [11, 11, 5.25]


def test_a_table_takes_what_it_lacks_from_the_videos_or_the_rate(tmp_path):
    keys = write_set(tmp_path, {"v_a": entry(frame=40)}) | dict(ann_file=tmp_path / "labels.csv", prefix="v_")
    keys["ann_file"].write_text("video,start,end,label\nA.mp4,0.32,0.8,run\na,1.12,1.44,RUN\n")
    encode(tmp_path / "videos/a.mp4", 40)
    for source in (dict(video_path=tmp_path / "videos"), dict(fps=25)):
        (sample,) = ActionFeatures(**keys, **source)
        torch.testing.assert_close(sample["segments"], torch.tensor([[2.0, 5], [7, 9]]))
        assert (sample["excerpt"].video, sample["excerpt"].duration) == ("a", pytest.approx(1.6))
    with pytest.raises(UserError, match=r"(?s)Set video_path .*line 2: a"):
        ActionFeatures(**keys)


def test_val_share_parts_the_videos_and_block_list_drops_some(tmp_path):
    database = {f"v{number}": ONE["a"] for number in range(30)}
    parts = [
        {
            video.name
            for video in feature_set(
                tmp_path, database, val_share=0.3, block_list=["V7.mp4"], training=is_training
            ).videos
        }
        for is_training in (True, False)
    ]
    assert parts[0] | parts[1] == database.keys() - {"v7"} and not parts[0] & parts[1] and len(parts[1]) > 3


@pytest.mark.parametrize(
    ("database", "settings", "words"),
    [
        (ONE, dict(subset_name="train"), "no video in subset_name='train'. Did you mean 'training'"),
        (ONE, dict(class_map=["running"]), r"database.a.annotations.0: 'run'. Did you mean 'running'"),
        (ONE, dict(class_map=["run", "run"]), "names 'run' twice"),
        (ONE, dict(block_list=["a"]), "block_list leaves none"),
        (ONE, dict(suffix="_rgb"), r"database.a: .*features has no file for a_rgb"),
        (ONE, dict(feature_stride=16), "100 rows for 400 frames, which is one in 4"),
        (ONE, dict(window_size=8), "None of the 24 windows .* longer than window_size"),
        ({"a": entry()}, {}, "None of the 1 videos"),
        (
            {"a": entry((1, 2, "x"), (38, 45, "x"))},
            {},
            "annotations.1: 38 to 45 s is outside a, which lasts 40 s",
        ),
        ({"a": entry((5, 2, "x"))}, {}, "annotations.0: 5 to 2 s ends before it starts"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, database, settings, words):
    with pytest.raises(UserError, match=words):
        feature_set(tmp_path, database, **settings)


def test_filter_gt_warns_and_learns_the_rest(tmp_path, caplog):
    database = {"a": entry((4, 8, "x"), (4, 8, "x"), (50, 60, "x"), (9, 3, "x"), (7, 7, "x"))}
    assert feature_set(tmp_path, database, filter_gt=True)[0]["segments"].tolist() == [[10, 20]]
    assert "annotations.2: 50 to 60 s is outside" in caplog.text and "annotations.4: 7 to 7 s" in caplog.text


@pytest.mark.parametrize(
    ("name", "subset", "actions"),
    [("thumos14_test", "testing", 3358), ("anet_validation", "validation", 7271)],
)
def test_real_ground_truth_loads_whole(tmp_path, outside_data, name, subset, actions):
    path = outside_data / f"detection/{name}_ground_truth.json"
    database = json.loads(path.read_text())["database"]
    np.save(tmp_path / ".rows.npy", np.zeros((8, 2)))
    for video in database:
        (tmp_path / f"{video}.npy").symlink_to(tmp_path / ".rows.npy")
    keys = dict(subset_name=subset, filter_gt=True, resize_length=8, training=False)
    keys |= {} if all(record.get("duration") for record in database.values()) else dict(fps=1e-3)
    assert (
        sum(len(video.actions) for video in ActionFeatures(ann_file=path, data_path=tmp_path, **keys).videos)
        == actions
    )


def video_set(folder, text, **settings):
    (folder / "labels.csv").write_text(f"video,start,end,label\n{text}")
    return ActionVideos(
        ann_file=folder / "labels.csv", data_path=folder / "videos", size=(64, 96), **settings
    )


def test_labels_stay_right_at_a_variable_frame_rate(tmp_path):
    ticks = [*range(30), *range(30, 150, 6)]  # Frames 35 to 39 are on display from 2.4 s to 3.6 s.
    encode(tmp_path / "videos/a.mp4", 50, ticks=ticks)
    for settings in (
        dict(window_size=64),
        dict(window_size=48, fps=25, feature_stride=3),
        dict(resize_length=40),
    ):
        sample = video_set(tmp_path, "a,2.4,3.6,run", **settings)[0]
        shown, (start, end) = np.array(shown_indices(sample["inputs"])), sample["segments"][0].tolist()
        places = np.arange(len(shown)) + 0.5 * ("resize_length" in settings)
        assert ((shown >= 35) & (shown <= 39)).tolist() == (
            (places >= start - 1e-3) & (places < end - 1e-3)
        ).tolist()


def test_frames_are_those_of_the_recipes(tmp_path):
    encode(tmp_path / "videos/a.mp4", 30)
    sample = video_set(tmp_path, "a,0.2,0.8,run", feature_stride=4, window_size=10)[0]
    assert shown_indices(sample["inputs"]) == [*range(0, 30, 4), 28, 28] and sample["mask"].sum() == 8
    sample = video_set(tmp_path, "a,0.2,0.8,run", resize_length=4, frames_per_step=4)[0]
    assert shown_indices(sample["inputs"]) == [round((index + 0.5) * 30 / 16 - 0.5) for index in range(16)]
    assert len(sample["mask"]) == 4


def test_a_folder_of_pictures_needs_a_rate_and_a_broken_video_is_named(tmp_path):
    frame_folder(tmp_path / "videos/a")
    (tmp_path / "videos/b.mp4").write_text("no video")
    assert video_set(tmp_path, "a,1,2,run", window_size=12, fps=4)[0]["segments"].tolist() == [[4, 8]]
    with pytest.raises(UserError, match=r"(?s)line 2: .*a has no frame rate.*line 3: .*b.mp4"):
        video_set(tmp_path, "a,1,2,run\nb,1,2,run", window_size=12)


def test_augmentation_is_seeded_the_same_for_all_frames_and_for_training_only(tmp_path):
    encode(
        tmp_path / "videos/a.mp4",
        [np.random.default_rng(0).integers(0, 255, (8, 12, 3), np.uint8).repeat(8, 0).repeat(8, 1)] * 4,
        crf=0,
    )
    settings = dict(
        window_size=4, crop_area=(0.3, 1.0), random_flip=True, rand_augment=True, color_jitter=0.4
    )

    def frames(seed, **further):
        torch.manual_seed(seed)
        return video_set(tmp_path, "a,0,0.1,run", **further)[0]["inputs"]

    first = frames(0, **settings)
    assert first.shape == (4, 64, 96, 3) and (first == first[0]).all()
    assert first.equal(frames(0, **settings)) and not first.equal(frames(1, **settings))
    assert frames(0, **settings, training=False).equal(frames(1, window_size=4))


def test_a_feature_file_that_ends_early_is_named_and_so_is_the_count_of_unlisted_videos(tmp_path, caplog):
    keys = write_set(tmp_path, ONE | {"b": ONE["a"]})
    for name in ("b", "unlisted"):
        np.save(tmp_path / f"features/{name}.npy", np.zeros((30, 2), np.float32))
    with caplog.at_level("INFO", "ds_train"):
        dataset = ActionFeatures(**keys)
    assert len(dataset[0]["mask"]) == 100 and "has 1 more videos than" in caplog.text
    with pytest.raises(Unreadable, match=r"b.npy covers only 12 of its video's 40 s"):
        dataset[1]
