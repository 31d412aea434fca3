"""Frozen parameters are written once in a run, and each checkpoint is whole all the same."""

import errno
import json
import os
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file

import ds_train
from ds_train.checkpoint.folder import RunFolder
from ds_train.checkpoint.frozen_files import find_earlier_files
from ds_train.checkpoint.write import Range
from ds_train.checkpoint.writer import WriterRanks
from ds_train.distributed.ranks import Ranks
from tests.checkpoint.test_resume import ADAMW, flip_a_bit, full
from tests.support.jobs import ROOT, Job, checkpoints, run_main, tensors, train, write_config

FROZEN = "main/weights/head.bias", "main/weights/head.weight"
FIRST_FILE = "frozen_main_00000.safetensors"


def config():
    return full(
        optim=ADAMW | dict(groups=[dict(match="head", frozen=True)]),
        checkpoint=dict(every=1, keep=2),
        logging=dict(count_flops=False),
    )


def frozen_inodes(checkpoint):
    names = json.loads((checkpoint / "manifest.json").read_text())["frozen"]["main"]
    return {(checkpoint / name).stat().st_ino for name in names}


def assert_same_frozen_values(checkpoint, halfway):
    assert all(tensors(checkpoint)[key].equal(tensors(halfway)[key]) for key in FROZEN)


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    run = tmp_path_factory.mktemp("halfway") / "run"
    train(config(), run, "train.stop_at=4", ranks=2).ok()
    return run


@pytest.fixture
def copied(halfway, run):
    subprocess.run(["cp", "-a", halfway, run], check=True)  # Unlike `shutil.copytree`, it keeps hard links.
    return run


def test_all_checkpoints_share_the_files_that_alone_hold_the_frozen_parameters(halfway):
    paths = [*checkpoints(halfway), *halfway.glob("best/*")]
    assert len(paths) == 3 and len(set().union(*map(frozen_inodes, paths))) == 2
    assert sorted(load_file(paths[0] / FIRST_FILE)) == list(FROZEN)
    assert not load_file(paths[0] / "rank_00000.safetensors").keys() & set(FROZEN)


def test_a_later_job_on_other_ranks_links_them_and_outlives_their_first_checkpoint(copied, halfway, tmp_path):
    os.link(checkpoints(copied)[0] / FIRST_FILE, held := tmp_path / "held")
    train(config(), copied, "engine.zero_stage=3").ok()
    assert [path.name[-1] for path in checkpoints(copied)] == ["6", "7"]
    assert all((path / FIRST_FILE).samefile(held) for path in [*checkpoints(copied), *copied.glob("best/*")])
    alone = shutil.copytree(checkpoints(copied)[-1], tmp_path / "alone")
    shutil.rmtree(copied)
    assert ds_train.load_model(alone).head.weight.equal(tensors(halfway)["main/weights/head.weight"])


def changed_bit(values):
    values[FROZEN[1]].view(torch.int32)[-1, -1] ^= 1


@pytest.mark.parametrize(
    ("change", "reset_nets", "is_linked"),
    [
        (lambda values: None, [], True),
        (lambda values: None, ["main"], False),
        (changed_bit, [], False),
        (lambda values: values.pop(FROZEN[0]), [], False),
        (lambda values: values.update({FROZEN[0]: values[FROZEN[0]].view(torch.int32)}), [], False),
    ],
    ids=["same", "reset", "one bit", "thawed", "dtype"],
)
def test_only_the_very_same_parameters_are_linked(halfway, change, reset_nets, is_linked):
    change(values := {key: tensors(halfway)[key] for key in FROZEN})
    ranges = [Range(key, tuple(tensor.shape), 0, tensor.flatten()) for key, tensor in values.items()]
    found = find_earlier_files(RunFolder(halfway), {"main": ranges}, reset_nets, WriterRanks(Ranks()))
    assert ("main" in found) == is_linked


def test_a_file_that_fails_its_checksum_is_not_linked_even_if_its_values_are_right(copied):
    ranges = [Range(key, tuple((whole := tensors(copied)[key]).shape), 0, whole.flatten()) for key in FROZEN]
    with (checkpoints(copied)[-1] / FIRST_FILE).open("ab") as file:
        file.write(b"more")
    assert not find_earlier_files(RunFolder(copied), {"main": ranges}, [], WriterRanks(Ranks()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "option",
    ["resume.reset_nets=[main]", "optim.groups.0.match=head.weight", "optim.groups.0.match=gain"],
)
def test_a_reset_or_another_frozen_set_gets_new_files(copied, halfway, option):
    train(config(), copied, option, "train.stop_at=5", ranks=2).ok()
    old, new = checkpoints(copied)
    assert not frozen_inodes(old) & frozen_inodes(new)
    assert_same_frozen_values(old, halfway)
    assert tensors(new)[FROZEN[0]].equal(tensors(old)[FROZEN[0]]) == ("reset" in option)  # Else it is thawed.


def with_one_link_at_most(arguments):
    link = os.link

    def refusing(source, target):
        if source.name != FIRST_FILE:
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))
        link(source, target)

    os.link = refusing
    return run_main(arguments)


def test_where_links_fail_each_checkpoint_gets_a_copy_and_the_earlier_files_are_spared(copied, halfway):
    arguments = [str(write_config(config(), copied)), f"--work-dir={copied}", "--cfg-options=train.stop_at=5"]
    Job(with_one_link_at_most, arguments).finish().ok()
    old, new = checkpoints(copied)
    assert not frozen_inodes(old) & frozen_inodes(new)
    for path in (old, new):
        assert_same_frozen_values(path, halfway)


def with_meddling(arguments, run):
    """Damage the shared file after step 5 is saved, and delete all checkpoints after step 6 is."""
    from ds_train.training.checkpointing import Checkpointer

    save = Checkpointer.save

    def meddling(self, progress, **settings):
        save(self, progress, **settings)
        self.wait()
        if progress.step == 5:
            flip_a_bit(checkpoints(run)[-1] / FIRST_FILE)
        if progress.step == 6:
            shutil.move(run / "checkpoints", run / "moved")

    Checkpointer.save = meddling
    return run_main(arguments)


def test_a_running_job_writes_the_files_anew_if_they_are_changed_or_gone(copied, halfway):
    Job(with_meddling, [str(write_config(config(), copied)), f"--work-dir={copied}"], copied).finish().ok()
    for path in (copied / "moved/step_00000006", copied / "checkpoints/step_00000007"):
        assert_same_frozen_values(path, halfway)


def test_a_damaged_shared_file_is_named_as_shared_and_one_good_copy_repairs_all(copied, halfway):
    flip_a_bit(shared := checkpoints(copied)[0] / FIRST_FILE)
    result = train(config(), copied)
    assert (
        result.statuses == [2] and f"{FIRST_FILE} fails its checksum. Other checkpoints share" in result.err
    )
    shutil.copyfile(checkpoints(halfway)[0] / FIRST_FILE, shared)
    assert ds_train.load_model(copied / "best").head.bias.equal(tensors(halfway)[FROZEN[0]])


def test_stored_files_of_format_version_2_still_open(run):
    """Never regenerate these. A new format gets new files beside them."""
    kept = ROOT / "tests/checkpoint/version_2"
    expected = load_file(kept / "expected.safetensors")
    torch.testing.assert_close(ds_train.load_model(kept / "run")(expected["input"]), expected["output"])
    shutil.copytree(kept / "run", run)
    assert "Resuming from" in train(str(kept / "config.json"), run, ranks=3).ok().out
    final = {key: tensor for key, tensor in expected.items() if "/" in key}
    torch.testing.assert_close(tensors(run), final, rtol=0, atol=1e-6)
    assert frozen_inodes(checkpoints(run)[-1]) == frozen_inodes(checkpoints(run)[0])
