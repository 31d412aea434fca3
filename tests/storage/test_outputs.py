"""No command replaces a file that it did not write, or leaves half of one."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file

from ds_train.commands import predict as predicting
from ds_train.commands.scan import command as scanning
from ds_train.errors import UserError
from ds_train.models.tokenizer.network import FSQTokenizer
from ds_train.models.tokenizer.task import VideoTokenizer
from ds_train.storage.ownership import outputs_of
from ds_train.storage.writing import atomic_write
from tests.support import originals
from tests.support.commands import command, predict
from tests.support.folders import contents, files_limited_to
from tests.support.jobs import ROOT
from tests.support.videos import encode


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    assert command("convert", originals.tinyworlds(folder / "original"), folder / "model") == 0
    return folder / "model"


@pytest.fixture
def here(export, tmp_path, monkeypatch):
    """The current folder, with `model` and `in.mp4`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(export, "model")
    encode(tmp_path / "in.mp4", 3)
    return tmp_path


def write(path, text, command="predict"):
    with outputs_of(command), atomic_write(path) as partial:
        partial.write_text(text)


@given(
    st.lists(st.tuples(st.sampled_from(["predict", "scan", "user", "remove", "move"]), st.sampled_from("ab")))
)
def test_a_command_replaces_exactly_what_it_wrote_last(events):
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "start")).mkdir()
        authors, texts = {}, {}
        for number, (actor, file) in enumerate(events):
            text = f"{name} {number}"
            if actor == "move":
                folder = folder.rename(folder.with_name(str(number)))
            elif actor == "remove":
                (folder / file).unlink(missing_ok=True)
                authors.pop(file, None)
            elif actor == "user" or authors.get(file, actor) == actor:
                (folder / file).write_text(text) if actor == "user" else write(folder / file, text, actor)
                authors[file], texts[file] = actor, text
            else:
                with pytest.raises(UserError, match="would be replaced"):
                    write(folder / file, text, actor)
            assert contents(folder) == {file: texts[file].encode() for file in authors}


@pytest.mark.parametrize("lost", ["cache", "attributes"])
def test_either_kind_of_receipt_is_enough(tmp_path, monkeypatch, lost):
    write(path := tmp_path / "first/out.txt", str(tmp_path))
    if lost == "cache":
        if not os.listxattr(path):
            pytest.skip("this file system has no extended attributes")
        monkeypatch.setenv("DS_TRAIN_CACHE", str(tmp_path / "another machine"))
    else:
        path = Path(shutil.copyfile(path, tmp_path / "out.txt"))
    write(path, "again")
    assert path.read_text() == "again"


def test_a_file_that_appears_during_the_work_is_not_replaced(tmp_path):
    with pytest.raises(UserError), atomic_write(tmp_path / "out") as partial:
        partial.write_text("ours")
        (tmp_path / "out").write_text("theirs")
    assert contents(tmp_path) == {"out": b"theirs"}


def test_predict_refuses_what_is_not_its_own_before_it_loads_the_model(here, monkeypatch, capsys):
    assert [predict("model", "in.mp4", "out.mp4") for _ in range(2)] == [0, 0]
    shutil.copy2("out.mp4", "kept.mp4")
    Path("link.mp4").symlink_to("in.mp4")
    Path("dangling.mp4").symlink_to("nowhere")
    Path("alias").symlink_to(here)
    Path("other").mkdir()
    Path("other/out.mp4").hardlink_to("out.mp4")
    before = contents(here)
    monkeypatch.setattr(predicting, "open_model", None)
    for output in (
        "model/model.safetensors",
        "model/tokens.safetensors",
        "alias/other/../model/config.json",
        "in.mp4",
        "kept.mp4",
        "link.mp4",
        "dangling.mp4",
        "alias/out.mp4",
        "other/out.mp4",
    ):
        assert predict("model", "out.mp4", output) == 2, output
        assert contents(here) == before


def test_an_own_tasks_files_are_guarded_too(here, monkeypatch, capsys):
    def own(self, source, destination, text: str = "first"):
        destination.write_text(text)
        save_file({"zero": torch.zeros(1)}, destination.with_suffix(".side"))

    monkeypatch.setattr(VideoTokenizer, "predict", own)
    monkeypatch.setattr(VideoTokenizer, "options_from_data", ())
    before = contents(here)
    assert [predict("model", "in.mp4", "out.txt", f"text={text}") for text in ("one", "two")] == [0, 0]
    assert contents(here).keys() - before == {"out.txt", "out.side"} and Path("out.txt").read_text() == "two"
    Path("out.side").write_text("mine")
    before = contents(here)
    assert predict("model", "in.mp4", "out.txt") == 2
    assert "out.side would be replaced" in capsys.readouterr().err and contents(here) == before


def test_an_own_task_fills_a_folder_and_keeps_what_it_finished_before_a_failure(here, monkeypatch):
    def own(self, source, destination, fails: bool = False):
        (destination / "deep").mkdir(parents=True, exist_ok=True)
        (destination / "deep/a.txt").write_text(str(fails))
        os.utime(destination / "deep/a.txt", (1, 1))
        (destination / "b.txt").write_text("half" if fails else "whole")
        if fails:
            raise MemoryError

    monkeypatch.setattr(VideoTokenizer, "predict", own)
    monkeypatch.setattr(VideoTokenizer, "options_from_data", ())
    assert predict("model", "in.mp4", "out", "fails=True") == 1
    assert contents(here / "out") == {"deep": False, "deep/a.txt": b"True"}
    Path("out/notes").write_text("mine")
    assert predict("model", "in.mp4", "out") == 0
    assert contents(here / "out") == {
        "deep": False,
        "deep/a.txt": b"False",
        "b.txt": b"whole",
        "notes": b"mine",
    }


def out_of_gpu_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB.")


@pytest.mark.parametrize(
    "allocate", [lambda: bytearray(2**60), lambda: torch.empty(2**60, dtype=torch.uint8), out_of_gpu_memory]
)
def test_lack_of_memory_is_one_message_and_leaves_no_file(here, monkeypatch, capsys, allocate):
    before = contents(here)
    monkeypatch.setattr(FSQTokenizer, "encode", lambda *_: allocate())
    assert predict("model", "in.mp4", "out.safetensors") == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert "ran out of memory" in message and "smaller size" in message and contents(here) == before


@pytest.mark.parametrize(
    "arguments",
    [
        ("predict", "model", "in.mp4", "-o", "out.mp4"),
        ("predict", "model", "in.mp4", "-o", "out.safetensors"),
        ("convert", "model", "out"),
        ("report", ROOT / "tests/checkpoint/version_1/run", "-o", "out.html"),
    ],
    ids=["video", "tokens", "convert", "report"],
)
def test_a_full_disk_is_one_message_and_leaves_no_file(here, capsys, arguments):
    before = contents(here)
    with files_limited_to(100):
        status = command(*arguments)
    message = capsys.readouterr().err.splitlines()[-1]
    assert status and "File too large" in message and ".partial" not in message and contents(here) == before


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_full_disk_is_also_known_in_a_librarys_own_error(here, monkeypatch, capsys, save):
    def own(self, source, destination):
        save({"zeros": torch.zeros(10**4)}, destination)

    monkeypatch.setattr(VideoTokenizer, "predict", own)
    monkeypatch.setattr(VideoTokenizer, "options_from_data", ())
    before = contents(here)
    with files_limited_to(1000):
        status = predict("model", "in.mp4", "out.bin")
    assert status == 1 and "Free some space" in capsys.readouterr().err and contents(here) == before


def test_a_sheet_replaces_only_an_earlier_sheet(here, monkeypatch, capsys):
    Image.new("RGB", (8, 8)).save("contact_sheet.jpg")
    before = contents(here)
    assert [command("scan", "in.mp4", "--jobs", 1) for _ in range(2)] == [0, 0]
    assert contents(here).items() > before.items() and contents(here).keys() - before == {
        "contact_sheet_2.jpg"
    }
    before = contents(here)
    monkeypatch.setattr(scanning, "scan", None)
    for name in ("contact_sheet.jpg", "in.mp4"):
        assert command("scan", "in.mp4", "--sheet", name) == 2
    assert contents(here) == before


def test_a_report_replaces_only_an_unchanged_report(tmp_path):
    arguments = "report", ROOT / "tests/checkpoint/version_1/run", "-o", (page := tmp_path / "page.html")
    assert [command(*arguments) for _ in range(2)] == [0, 0]
    page.write_text(edited := page.read_text() + "<p>My notes</p>")
    assert command(*arguments) == 2 and page.read_text() == edited
