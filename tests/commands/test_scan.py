"""Test that `ds-train scan` gives each video its status and finds damaged files."""

import json
import shutil

import pytest
from PIL import Image

from ds_train.cli import main
from tests.support.jobs import Job
from tests.support.videos import AWKWARD, FILES, FOLDER, encode


def scan(folder, sheet, *flags):
    """In a process of its own, so that all it prints is seen."""
    return Job(main, ["scan", str(folder), "--sheet", str(sheet), *flags]).finish().ok().out


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    sheet = tmp_path_factory.mktemp("scan") / "sheet.jpg"
    return json.loads(scan(FOLDER, sheet, "--json", "--backend", "decord"))


def test_each_file_gets_its_status(report):
    statuses = {"good": "usable", "short": "short", "broken": "broken"}
    expected = {name: statuses[entry["kind"]] for name, entry in FILES.items() if entry["kind"] in statuses}
    assert {file["name"]: file["status"] for file in report["files"]} == expected
    assert all((file["reason"] is None) == (file["status"] == "usable") for file in report["files"])
    frames = sum(entry["frames"] for entry in FILES.values() if entry["kind"] == "good")
    assert [report["totals"][key] for key in ("usable", "short", "broken", "frames")] == [23, 1, 4, frames]
    assert [file["name"] for file in report["ignored"]] == ["manifest.json"]
    assert Image.open(report["contact_sheet"]).width > 800


def test_the_files_that_decord_misreads_are_named(report):
    misread = {"edit_list.mp4", "hevc10.mp4", "mpeg4_bframes.avi", "sar.mp4", "start_offset.ts"}
    refused = {"anim.gif", "av1.mp4", "no_count.mkv"}
    assert {file["name"] for file in report["files"] if file["decord"]} == misread | refused


def test_what_is_amiss_or_ignored_is_named(tmp_path, capsys):
    main(["scan", str(AWKWARD), "--sheet", str(tmp_path / "sheet.jpg"), "--num-frames", "1", "--jobs", "1"])
    text = capsys.readouterr().out
    for words in (
        "in.webm is cut short: it ends inside a packet",
        "frames_missing/frames has gaps in its numbering, which clips jump over: 5 to 14 between",
        "are ignored: frame_017 (1).png",
        "grey_12_in_16_bits/frames has 16-bit frames that are nearly black",
        "in.ts changes its size from 128x72 to 72x128 at frame 14",
        "mixed_sizes/frames holds pictures of 2 sizes",
        "untagged_hd/truth.png is a picture of no numbered sequence",
        "read as BT.709: untagged_hd/in.mp4, untagged_wide_hd/in.mp4",
    ):
        assert text.count(words) == 1, words


def test_a_change_of_size_that_the_index_cannot_see_is_found(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ds_train.data.media.size_headers.SIZE_HEADERS", {})
    path = shutil.copy(AWKWARD / "size_change_in_stream/in.ts", tmp_path)
    main(["scan", path, "--sheet", str(tmp_path / "sheet.jpg"), "--json", "--jobs", "1"])
    assert "to 72x128 at frame 14" in json.loads(capsys.readouterr().out)["files"][0]["warnings"][0]


def test_damage_that_only_reading_shows_is_found(tmp_path):
    path = encode(tmp_path / "videos/[red]late.mov", 30, "png", "rgb24")
    path.write_bytes(b"\0\0\0\0".join(path.read_bytes().rsplit(b"\x89PNG", 1)))
    shutil.copy(FOLDER / "vfr.mp4", path.parent)
    text = scan(path.parent, tmp_path / "sheet.png")
    assert "[red]late.mov is damaged at or just before frame 29 of 30." in text
    assert "1 usable, 0 short, 1 broken." in text and "variable frame rate: vfr.mp4" in text
