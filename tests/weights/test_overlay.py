"""`convert` with several sources."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.commands import command

SOURCES = {"base": "abc", "tuned": "bc", "head": "cd", "rest": "ab"}


def converted(folder, *names):
    for number, name in enumerate(names):
        tensors = {key: torch.tensor([float(number)]) for key in SOURCES[name]}
        save_file(tensors, folder / f"{name}.safetensors")
    return command("convert", *(folder / f"{name}.safetensors" for name in names), folder / "export")


def test_a_later_source_wins(tmp_path):
    assert converted(tmp_path, "base", "tuned", "head") == 0
    weights = load_file(tmp_path / "export/model.safetensors")
    assert {key: tensor.item() for key, tensor in weights.items()} == dict(a=0, b=1, c=2, d=2)


@pytest.mark.parametrize("names", [("tuned", "base"), ("tuned", "head", "rest")])
def test_a_source_that_later_ones_wholly_hide_is_refused(tmp_path, capsys, names):
    assert converted(tmp_path, *names) == 2 and not (tmp_path / "export").exists()
    assert "tuned.safetensors would have no effect" in capsys.readouterr().err
