import itertools
import shutil

import pytest
import torch

from ds_train.config.load import load_config
from ds_train.data import probe, read_frames
from ds_train.data.clips import VideoFolder
from ds_train.errors import UserError
from tests.support.videos import BUNNY, FOLDER, shown_indices

PLAIN = FOLDER / "h264.mp4"


def clips(count=40, index=0, root=PLAIN, **settings):
    torch.manual_seed(0)
    dataset = VideoFolder(root, **dict(num_frames=5, size=(32, 48)) | settings)
    return [shown_indices(dataset[index]["video"]) for _ in range(count)]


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


def test_a_short_video_repeats_frames():
    assert clips(1, root=FOLDER / "too_short.mp4", num_frames=9) == [[0, 0, 1, 1, 2, 2, 3, 3, 4]]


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
    assert VideoFolder(tmp_path).names() == ["a.webm", "b b/z.MP4"]


@pytest.mark.parametrize(("name", "message"), [("missing", "does not exist"), (".", "holds no videos")])
def test_a_folder_without_videos_is_refused(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        VideoFolder(tmp_path / name)
