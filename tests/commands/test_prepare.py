"""Test how `ds-train prepare` re-encodes videos, resumes, and decides which outputs are outdated."""

import json
import os
import shutil

import av
import numpy as np
import pytest

from ds_train.cli import main
from ds_train.commands.prepare import provenance
from ds_train.data import probe, read_frames
from ds_train.data.clips import VideoFolder
from ds_train.data.media.video import indexed_video
from ds_train.data.order import stable_hash
from ds_train.data.video_writer import write_video
from ds_train.models.common.quality import psnr
from tests.support.folders import files_limited_to
from tests.support.jobs import Job
from tests.support.videos import BUNNY, FILES, FOLDER, encode, frame_folder, pattern, shown_indices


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
        assert (probe(made).height, probe(made).width) == probe(given).size_with_short_side(64)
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


def outcome(source, made, capsys, *flags):
    prepare(source, made, "--jobs", "1", *flags)
    return capsys.readouterr().err


def lookalikes(first, second):
    """Write two videos of equal size and time, which differ only in their middle frame."""
    for path, middle in ((first, 1), (second, 7)):
        encode(path, map(pattern, [0, middle, 2]), "rawvideo")
        os.utime(path, ns=(10**18, 10**18))
    assert first.stat().st_size == second.stat().st_size


def shown(path):
    return shown_indices(read_frames(path, range(probe(path).frames)))


def test_another_source_of_equal_name_size_and_time_is_not_up_to_date(tmp_path, capsys):
    first, second, made = tmp_path / "first/a.avi", tmp_path / "second/a.avi", tmp_path / "made"
    lookalikes(first, second)
    outcome(first.parent, made, capsys)
    assert "was not made from it" in outcome(second.parent, made, capsys)
    assert shown(made / "a.mp4") == [0, 1, 2]
    shutil.copy2(second, first)
    assert "1 encoded" in outcome(first.parent, made, capsys)
    assert shown(made / "a.mp4") == [0, 7, 2]


def test_a_source_is_read_only_if_it_may_have_changed_and_a_moved_one_is_not_encoded(
    tmp_path, capsys, monkeypatch
):
    source, made = encode(tmp_path / "source/a.mkv", 3).parent, tmp_path / "made"
    frame_folder(source / "frames", 2)
    outcome(source, made, capsys)
    assert "2 up to date" in outcome(shutil.copytree(source, tmp_path / "copy"), made, capsys)
    monkeypatch.setattr(provenance, "digest_of", None)
    assert "2 up to date" in outcome(source.rename(tmp_path / "moved"), made, capsys)


@pytest.mark.parametrize(("first", "second"), [("a.mov", "a.mkv"), ("a.mov", "a.mp4"), ("a.mp4", "A.mov")])
def test_no_video_is_written_twice_when_a_namesake_comes_and_goes(tmp_path, capsys, first, second):
    source, made = encode(tmp_path / "source" / first, 2).parent, tmp_path / "made"
    outcome(source, made, capsys)
    encode((source := source.rename(tmp_path / "moved")) / second, 3)
    assert "1 encoded, 1 up to date, 0 left out" in outcome(source, made, capsys)
    (source / first).unlink()
    assert "0 encoded, 1 up to date, 0 left out" in outcome(source, made, capsys)
    assert sorted(probe(path).frames for path in made.glob("*.mp4")) == [2, 3]


def test_the_first_releases_outputs_are_outdated_but_ours(tmp_path, capsys):
    source, made = encode(tmp_path / "source/a.mov", 3), tmp_path / "made"
    settings = dict(size=256, gop=12, crf=16, source_fps=None, assume_bt709=True)
    recipe = json.dumps([[source.stat().st_size, source.stat().st_mtime_ns], settings])
    made.mkdir()
    comment = f"ds-train prepare of {stable_hash(str(source.resolve())):x}:{recipe}"
    write_video(made / "a.mp4", [pattern(9)], 25, comment=comment)
    encode(source.parent / "a.mkv", 2)
    assert "2 encoded, 0 up to date, 0 left out" in outcome(source.parent, made, capsys)
    assert {path.name: shown(path) for path in made.glob("*.mp4")} == {
        "a.mp4": [0, 1, 2],
        "a.mkv.mp4": [0, 1],
    }


def test_an_output_that_was_edited_and_a_lock_file_of_the_users_stay(tmp_path, capsys):
    source, made = encode(tmp_path / "source/a.mkv", 3).parent, tmp_path / "made"
    outcome(source, made, capsys)
    with av.open(made / "a.mp4") as container:
        comment = container.metadata["comment"]
    write_video(made / "a.mp4", [pattern(9)], 25, comment=comment)  # Editors keep the metadata.
    (made / ".lock").write_text("mine")
    assert "no longer as it was written" in outcome(source, made, capsys, "--crf", "20")
    assert shown(made / "a.mp4") == [9] and (made / ".lock").read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "matrix"), [((), "ITU709"), (("--assume-bt709",), "ITU709"), (("--no-assume-bt709",), "ITU601")]
)
def test_untagged_hd_is_read_as_bt709_by_default(tmp_path, flags, matrix):
    source = encode(tmp_path / "hd.mp4", [np.full((720, 1280, 3), (30, 200, 30), np.uint8)])
    with av.open(source) as container:
        expected = next(container.decode(video=0)).to_ndarray(
            format="rgb24", src_colorspace=matrix, threads=1
        )
    assert prepare(source, tmp_path / "made", "--size", "18", *flags) == 0
    np.testing.assert_allclose(read_frames(tmp_path / "made/hd.mp4", [0])[0, 9, 9], expected[9, 9], atol=3)


@pytest.mark.parametrize("room", [0, 2000])
def test_a_full_disk_is_one_message_and_leaves_no_partial_file(tmp_path, capsys, room):
    with files_limited_to(room):
        status = prepare(BUNNY, tmp_path, "--size", "32")
    (message,) = capsys.readouterr().err.splitlines()
    assert status == 1 and f"{tmp_path / BUNNY.name} cannot be written: File too large" in message
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]
