import shutil

import av
import numpy as np
import pytest

from ds_train.cli import main
from ds_train.data import probe, read_frames
from ds_train.data.clips import VideoFolder
from ds_train.data.media.video import indexed_video
from ds_train.models.layers.quality import psnr
from tests.support.jobs import Job
from tests.support.videos import BUNNY, FILES, FOLDER, encode, frame_folder, shown_indices


def prepare(source, destination, *flags):
    return main(["prepare", str(source), str(destination), *flags])


def versions(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("[!.]*")}


def test_every_good_file_keeps_its_frames_and_their_times(tmp_path, capsys):
    assert prepare(FOLDER, tmp_path, "--size", "64") == 0
    assert "24 encoded, 0 up to date, 4 left out" in capsys.readouterr().err
    for name in (name for name in FILES if FILES[name]["kind"] == "good"):
        whole = tmp_path / f"{name}.mp4"  # Where two sources differ only in their endings.
        given, made = FOLDER / name, whole if whole.exists() else (tmp_path / name).with_suffix(".mp4")
        frames, first = probe(given).frames, FILES[name]["first_index"]
        assert shown_indices(read_frames(made, range(frames))) == list(range(first, first + frames))
        assert (probe(made).height, probe(made).width) == probe(given).size_for(64)
        assert probe(made).duration == pytest.approx(probe(given).duration, abs=1e-4)
        np.testing.assert_allclose(indexed_video(made).times(), indexed_video(given).times(), atol=1e-4)


def test_footage_stays_sharp_and_gets_short_gops(tmp_path):
    assert prepare(BUNNY, tmp_path, "--size", "128", "--gop", "8") == 0
    (made,) = tmp_path.glob("*.mp4")
    with av.open(made) as container:
        keys = np.flatnonzero([packet.is_keyframe for packet in container.demux(video=0)])
    assert np.diff([*keys, 132]).max() == 8
    clips = (VideoFolder(root, 132, size=128)[0]["video"].permute(3, 0, 1, 2) / 255 for root in (BUNNY, made))
    assert psnr(*(clip[None] for clip in clips)) > 36


def test_the_split_of_a_prepared_collection_is_that_of_its_source(tmp_path):
    for number in range(12):
        encode(tmp_path / f"source/deep/{number}.MKV", 2)
    frame_folder(tmp_path / "source/frames", 2)
    assert prepare(tmp_path / "source", tmp_path / "made") == 0
    source, made = (VideoFolder(tmp_path / root, 2, val_share=0.4).names() for root in ("source", "made"))
    assert [name.removesuffix(".MKV") + ".mp4" for name in source] == made


def test_a_killed_run_goes_on_where_it_was(tmp_path):
    (source := tmp_path / "source").mkdir()
    for number in range(4):
        shutil.copy(BUNNY, source / f"{number}.mp4")
    job = Job(main, ["prepare", str(source), str(made := tmp_path / "made"), "--size", "128", "--jobs", "1"])
    job.wait_until(lambda: versions(made) and any(made.glob(".partial.*")))
    job.kill()
    done = versions(made)
    assert len(done) < 4 and prepare(source, made, "--size", "128") == 0
    assert done.items() < versions(made).items() and not any(made.glob(".partial.*"))
    assert [probe(made / f"{number}.mp4").frames for number in range(4)] == [132] * 4


def test_only_its_own_outdated_files_are_replaced(tmp_path, capsys):
    source, made = tmp_path / "source", tmp_path / "made"
    for name in ("same", "changed", "taken"):
        encode(source / f"{name}.mkv", 3)
    foreign = encode(made / "taken.mp4", 7).read_bytes()
    prepare(source, made)
    encode(source / "changed.mkv", 5)
    assert prepare(source, made) == 0
    assert "1 encoded, 1 up to date, 1 left out" in capsys.readouterr().err.splitlines()[-1]
    assert probe(made / "changed.mp4").frames == 5 and (made / "taken.mp4").read_bytes() == foreign
    assert prepare(source, source / "inside") == 2


def test_a_picture_that_was_overwritten_is_encoded_again(tmp_path):
    folder = frame_folder(tmp_path / "source/frames", 4)
    command = ["prepare", str(folder.parent), str(tmp_path / "prepared")]
    assert main(command) == 0
    shutil.copyfile(folder / "1.png", folder / "2.png")
    assert main(command) == 0
    assert shown_indices(read_frames(tmp_path / "prepared/frames.mp4", range(4))) == [0, 1, 1, 3]
