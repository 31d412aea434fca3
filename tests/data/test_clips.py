"""Test how video data sets find files, split them, and sample, resize and crop clips."""

import itertools
import re
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_train.config.load import load_config
from ds_train.data import probe, read_frames
from ds_train.data.clips import VideoFolder
from ds_train.data.media.frame_folder import FrameFolder
from ds_train.data.media.recording import VideoInfo
from ds_train.data.sampling import Sampling
from ds_train.errors import Unreadable, UserError
from tests.support.videos import BUNNY, FILES, FOLDER, encode, pattern, shown_indices

PLAIN = FOLDER / "h264.mp4"


def dataset_of(root=PLAIN, **settings):
    torch.manual_seed(0)
    return VideoFolder(root, **dict(num_frames=5, size=(32, 48)) | settings)


def clips(count=40, index=0, **settings):
    dataset = dataset_of(**dict(clips_per_video=1) | settings)
    return [shown_indices(dataset[index]["video"]) for _ in range(count)]


def epoch(**settings):
    return [shown_indices(sample["video"]) for sample in dataset_of(**settings)]


def copies(folder, numbers):
    for number in numbers:
        shutil.copy(FOLDER / "too_short.mp4", folder / f"{number}.mp4")
    return folder


def strides(clip):
    return {later - earlier for earlier, later in itertools.pairwise(clip)}


def test_a_fixed_stride_from_a_random_start():
    drawn = clips(stride=3)
    assert all(strides(clip) == {3} for clip in drawn)
    assert len({clip[0] for clip in drawn}) > 20


def test_a_random_stride():
    assert {frozenset(strides(clip)) for clip in clips(stride=3, random_stride=True)} == {
        frozenset([n]) for n in (1, 2, 3)
    }


def test_held_out_clips_start_at_the_first_frame_and_spread_evenly():
    settings = dict(count=2, training=False, stride=2, random_stride=True, clips_per_video=2)
    assert clips(index=0, **settings) == [[0, 2, 4, 6, 8]] * 2
    assert clips(index=1, **settings) == [[87, 89, 91, 93, 95]] * 2


def test_a_long_recording_yields_as_many_clips_as_fit():
    assert epoch(training=False) == [list(range(first, first + 5)) for first in range(0, 95, 5)]
    assert [clip[0] for clip in epoch(training=False, clip_step=30)] == [0, 30, 60, 90]
    starts = [clip[0] for clip in epoch()]
    assert len(starts) == 19 and all(abs(start - 5 * number) <= 5 for number, start in enumerate(starts))


def test_no_clip_crosses_a_scene():
    drawn = epoch(scene_length=30, clips_per_video=6)
    assert {(clip[0] // 30, clip[-1] // 30) for clip in drawn} == {(n, n) for n in range(4)}


def test_sampling_by_rate_follows_the_clock_of_a_variable_rate_video(tmp_path):
    ticks = [*range(20), *range(20, 80, 3)]
    path = encode(tmp_path / "slowing.mkv", 40, ticks=ticks)
    on_display = [max(n for n, tick in enumerate(ticks) if tick <= moment) for moment in range(0, 60, 5)]
    assert clips(1, root=path, fps=5, num_frames=12, training=False) == [on_display]


@given(
    st.integers(1, 6),
    st.integers(1, 4) | st.floats(2, 60),
    st.booleans(),
    st.integers(0, 30),
    st.integers(1, 60),
    st.floats(0, 1, exclude_max=True),
)
def test_a_clip_stays_within_its_stretch(frames, spacing, random_stride, first, length, place):
    stride, fps = (spacing, None) if isinstance(spacing, int) else (1, spacing)
    sampling, info = Sampling(frames, stride, fps, random_stride and not fps), VideoInfo(100, 8, 8, 29.97)
    if sampling.why_no_clip(info, length) is None:
        clip = sampling.frames(FrameFolder(FOLDER, info, ""), range(first, first + length), place)
        assert len(clip) == frames and clip == sorted(clip) and first <= clip[0] <= clip[-1] < first + length


def test_crop_and_flip_are_random_in_training_alone_and_the_same_for_all_frames(tmp_path):
    whole = torch.from_numpy(pattern(37))
    path = encode(tmp_path / "still.mov", [whole.numpy()] * 2, "png", "rgb24")
    settings = dict(num_frames=2, size=(62, 95), resize=None, random_crop=True, random_flip=True)
    crops = [whole[top : top + 62, left : left + 95] for top in range(3) for left in range(2)]
    possible = torch.stack(crops + [crop.flip(1) for crop in crops])

    def seen(dataset):
        videos = (dataset[0]["video"] for _ in range(80))
        return {int((possible[:, None] == video).flatten(1).all(dim=1).nonzero()) for video in videos}

    assert seen(dataset_of(path, **settings)) == set(range(12))
    assert seen(dataset_of(path, **settings, training=False)) == {2}


def test_grey_clips_have_one_channel():
    video = dataset_of(grey=True)[0]["video"]
    assert video.shape == (5, 32, 48, 1) and int(video[0, 28, 3, 0]) == pytest.approx(81, abs=3)


def test_the_split_by_video_is_stable_when_files_are_added(tmp_path):
    def split():
        return [
            set(dataset_of(tmp_path, val_share=0.25, training=training).names()) for training in (True, False)
        ]

    copies(tmp_path, range(40))
    train, val = split()
    assert not train & val and len(train | val) == 40 and 4 <= len(val) <= 16
    copies(tmp_path, range(40, 70))
    more_train, more_val = split()
    assert train < more_train and val < more_val and not more_train & more_val


def test_a_cap_and_a_share_choose_nested_subsets(tmp_path):
    copies(tmp_path, range(20))
    few, more = (dataset_of(tmp_path, max_videos=cap).names() for cap in (3, 9))
    assert (len(few), len(more)) == (3, 9) and set(few) < set(more)
    few, more = (
        {clip[0] for clip in epoch(training=False, clip_step=1, share=share)} for share in (0.1, 0.5)
    )
    assert (len(few), len(more)) == (9, 46) and few < more and max(few) - min(few) > 60


def test_files_that_cannot_be_used_are_listed_once_and_left_out(tmp_path, caplog):
    root = shutil.copytree(FOLDER, tmp_path / "videos")
    names = [dataset_of(root, num_frames=9, training=training).names() for training in (True, False)]
    assert set(names[0]) == {name for name in FILES if FILES[name]["kind"] == "good"}
    assert sorted(
        re.findall(r"^  (\S+) (is empty|has sound|is cut|is too short|cannot)", caplog.text, re.M)
    ) == [
        ("audio_only.mp4", "has sound"),
        ("too_short.mp4", "is too short"),
        ("truncated_faststart.mp4", "is cut"),
        ("truncated_no_moov.mp4", "cannot"),
        ("zero_bytes.mp4", "is empty"),
    ]


def test_a_collection_of_short_videos_is_refused_with_the_length_that_is_needed():
    with pytest.raises(UserError, match="it has 5 frames, and a clip takes 9"):
        dataset_of(FOLDER / "too_short.mp4", stride=2)


@pytest.mark.parametrize("size", [(32, 48), (64, 96), (37, 55), (128, 192), (256, 384)])
def test_decord_gives_the_same_clips(size):
    settings = dict(stride=3, clips_per_video=4, size=size)
    assert epoch(backend="decord", **settings) == epoch(**settings)
    with pytest.raises(Unreadable, match=r"av1\.mp4 cannot be read by decord"):
        epoch(root=FOLDER / "av1.mp4", backend="decord")


def test_a_span_uses_all_of_its_frames_and_no_others():
    assert {frame for clip in clips(span=(0.5, 0.625)) for frame in clip} == set(range(48, 60))


def test_the_tiny_config_validates_on_frames_that_it_never_trains_on():
    data = load_config("video_vae/tiny").data
    assert data.train.arguments["root"].samefile(BUNNY) and data.val.arguments["root"].samefile(BUNNY)
    assert data.train.arguments["span"][1] <= data.val.arguments["span"][0]


def test_the_short_side_is_resized_and_the_centre_cropped():
    clip = VideoFolder(BUNNY, num_frames=1, size=64, training=False)[0]["video"][0]
    whole, info = read_frames(BUNNY, [0]), probe(BUNNY)
    left = (info.width - info.height) // 2
    square = whole[:, :, left : left + info.height].permute(0, 3, 1, 2).float()
    expected = torch.nn.functional.interpolate(square, 64, mode="bilinear", antialias=True)[0].permute(
        1, 2, 0
    )
    assert (clip - expected).abs().mean() < 5


def test_videos_are_found_below_the_root_in_any_letter_case(tmp_path):
    (tmp_path / "b b").mkdir()
    for name in ("b b/z.MP4", "a.webm", "._a.webm", "notes.txt"):
        shutil.copy(PLAIN, tmp_path / name)
    (tmp_path / "b b/loop").symlink_to(tmp_path)
    assert dataset_of(tmp_path).names() == ["a.webm", "b b/z.MP4"]


@pytest.mark.parametrize(("name", "message"), [("missing", "does not exist"), (".", "holds no videos")])
def test_a_folder_without_videos_is_refused(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        VideoFolder(tmp_path / name)
