"""Test that hostfiles are read as people save them, and that a faulty line is named."""

import pytest

from ds_train.launch.hostfile import read_hostfile
from tests.support.commands import command
from tests.support.jobs import ROOT


@pytest.mark.parametrize(
    "text",
    [
        (ROOT / "hostfile.example").read_text(),
        "\ufeffnode-1 slots=8\r\nnode-2 slots=8\r\n\r\n",
        "  node-1\tSlots = 8  # the big one\n\n#node-3 slots=8\nnode-2\u00a0slots=8 max_slots=8",
        "node-1,slots=8\r;\rnode-2;slots=8;",
    ],
)
def test_a_hostfile_as_people_save_it(tmp_path, text):
    (path := tmp_path / "hostfile").write_bytes(text.encode())
    assert [(host.name, host.slots) for host in read_hostfile(path)] == [("node-1", 8), ("node-2", 8)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, ["cannot be read: No such file"]),
        (b"# none\n", ["names no host"]),
        (
            b"a slots=8\nb\n\nc slots=8x\nA slots=4",
            ["line 2: expected", "line 4: expected", "line 5: A is in line 1"],
        ),
        (b"a slots=0", ["line 1: slots must be"]),
        (b"a slots=1\nlocalhost slots=1", ["line 2: the others cannot reach localhost"]),
        (b"-oProxyCommand=x slots=1\nn[1-2] slots=1\na;b slots=1", ["line 1", "line 2", "line 3"]),
        ("a slots=8".encode("utf-16"), ["is not UTF-8"]),
        (b"#" * 2**21, ["over 1 MiB"]),
    ],
    ids=range(8),
)
def test_a_faulty_one_is_refused_by_line(tmp_path, capsys, content, words):
    if content is not None:
        (tmp_path / "hostfile").write_bytes(content)
    assert command("train", "video_vae/tiny", "--hostfile", tmp_path / "hostfile") == 2
    err = capsys.readouterr().err
    assert all(phrase in err for phrase in words), err
