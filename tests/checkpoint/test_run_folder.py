"""A job removes and replaces only what its own run wrote."""

import json
import os
import shutil

import pytest

from ds_train.checkpoint.best_criterion import compare_criteria, held_out_default_switches, held_out_digest
from ds_train.checkpoint.folder import RunFolder
from ds_train.checkpoint.record import editing_record
from ds_train.checkpoint.run_identity import check_run_folder
from ds_train.config.component import to_json
from ds_train.config.load import load_config
from ds_train.errors import UserError
from ds_train.training.setup import set_up
from tests.support.folders import contents
from tests.support.jobs import ROOT, Job, checkpoints, lines, run_main, train, write_config
from tests.support.toys import gan, regression
from tests.support.videos import encode, pattern

RELEASED = ROOT / "tests/checkpoint/version_1"


def small():
    config = regression(
        train=dict(length=3), evaluation=dict(every=1, best="val/error"), checkpoint=dict(every=1, keep=3)
    )
    config["data"]["val"] = dict(type="Points", size=5)
    return config


def run_in(folder, arguments):
    os.chdir(folder)
    return run_main(arguments)


def train_in(project, config, *arguments):
    """Run a job whose folder is the default one."""
    return Job(run_in, project, [config, *arguments]).finish()


def write(path, config):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(config))


def names(folder):
    return sorted(int(path.name.removeprefix("step_")) for path in folder.iterdir())


@pytest.fixture(scope="module")
def first_project(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    write(project / "exp1/config.json", small())
    train_in(project, "exp1/config.json").ok()
    return project


@pytest.fixture
def project(first_project, tmp_path):
    """A copy of a project in which exp1/config.json has trained runs/config to its end."""
    return shutil.copytree(first_project, tmp_path / "project")


@pytest.fixture
def run(project):
    return project / "runs/config"


def test_a_namesake_config_is_refused_and_an_edited_one_goes_on(project, run):
    longer = small() | dict(train=dict(length=4))
    write(project / "exp2/config.json", longer)
    before = contents(run)
    result = train_in(project, "exp2/config.json")
    assert result.statuses == [2] and "exp1/config.json" in result.err and "--work-dir" in result.err
    assert contents(run) == before
    write(project / "exp1/config.json", longer)
    train_in(project, "exp1/config.json").ok()
    assert names(run / "checkpoints") == [2, 3, 4] and not (run / "set_aside").exists()


def test_a_released_run_goes_on_in_its_default_folder_but_not_for_a_namesake(tmp_path):
    run = shutil.copytree(RELEASED / "run", tmp_path / "runs/config")
    config = json.loads((RELEASED / "config.json").read_text())
    write(tmp_path / "exp1/config.json", config)
    write(tmp_path / "exp2/config.json", config | dict(ema=None))
    before = contents(run)
    assert train_in(tmp_path, "exp2/config.json").statuses == [2] and contents(run) == before
    copied = shutil.copytree(run / "checkpoints/step_00000003", run / "best/step_00000003")
    shutil.copytree(run / "best/step_00000002", run / "checkpoints/step_00000002")
    assert "Resuming from" in train_in(tmp_path, "exp1/config.json").ok().out
    train_in(tmp_path, "exp1/config.json", "--cfg-options", "train.length=8", "checkpoint.keep=1").ok()
    assert names(run / "checkpoints") == [2, 8]
    assert names(run / "best") == [3, 8] and contents(copied) == contents(checkpoints(RELEASED / "run")[0])
    assert not (run / "set_aside").exists()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((), "complete at step 3"),
        (("train.stop_at=1", "--resume", "runs/config/checkpoints/step_00000001"), "train.stop_at"),
    ],
    ids=["complete", "stop_at"],
)
def test_a_job_that_takes_no_step_changes_nothing_and_says_why(project, run, arguments, reason):
    before = contents(run)
    changes = "optim.lr=9", "checkpoint.keep=1", "data.val.size=6"
    out = train_in(project, "exp1/config.json", "--cfg-options", *changes, *arguments).ok().out
    assert "takes no step" in out and reason in out and contents(run) == before


def test_a_job_that_is_stopped_before_its_first_step_only_logs_that(run):
    before = contents(run)
    (run / "STOP").touch()
    assert "takes no step" in train(small(), run, "train.length=5", "checkpoint.keep=1").ok().out
    assert {name for name, _ in contents(run).items() ^ before.items()} == {"train.log", ".lock"}


def test_pruning_and_a_new_best_spare_all_that_the_user_put_there(run, tmp_path):
    (best,) = run.glob("best/*")
    assert best.name == "step_00000003"
    shutil.copytree(run / "checkpoints/step_00000002", run / "best/step_00000002")
    shutil.copytree(RELEASED / "run/best/step_00000002", run / "checkpoints/step_00000000")
    shutil.copytree(RELEASED / "export", best / "export")
    (run / "checkpoints/step_00000001/notes.txt").write_text("mine")
    (run / "checkpoints/.step_notes").mkdir()
    in_the_way = contents(shutil.copytree(RELEASED / "run/best/step_00000002", run / "best/step_00000004"))
    (run / "train.log").write_text("my own log\n")
    gone = "checkpoints/step_00000002", "checkpoints/step_00000003", "best/step_00000004"
    theirs = ("best/", "checkpoints/", "train.log")
    kept = {
        name: data
        for name, data in contents(run).items()
        if name.startswith(theirs) and not name.startswith(gone)
    }

    train(small(), run, "train.length=5", "checkpoint.keep=1").ok()
    assert contents(run).items() >= kept.items()
    assert [path.name[-1] for path in checkpoints(run)] == list("015") and names(run / "best") == [2, 3, 5]
    assert [contents(path) for path in run.glob("set_aside/*/best/*")] == [in_the_way]
    assert "Resuming from" in (run / "train_2.log").read_text()


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": '{"resume": true}'},
        {"config.json": "{}", "train.log": ""},
        {"config.json": (RELEASED / "run/config.json").read_text(), "train.log": "my own log"},
        {"metrics.jsonl": '{"step": 1, "loss": 2}\n'},
    ],
)
def test_a_users_files_are_not_taken_for_a_runs(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match="would be overwritten"):
        check_run_folder(RunFolder(tmp_path))


def test_an_edited_config_json_can_be_trained_from_and_is_never_overwritten(run):
    edited = (run / "config.json").read_text().replace('"3_steps"', '"4_steps"')
    (run / "config.json").write_text(edited)
    with pytest.raises(UserError, match="would be overwritten"):
        check_run_folder(RunFolder(run))
    train(str(run / "config.json"), run).ok()
    assert lines(run)[-1]["step"] == 4 and (run / "config.json").read_text() == edited


def with_videos(root):
    config = gan(train=dict(length=9), evaluation=dict(every=1, best="val/psnr", previews=1))
    val = dict(type="VideoFolder", root=str(root), num_frames=5, size=16)
    config["data"] = dict(train=dict(type="Noise"), val=val, batch_size=1, num_workers=0)
    return config


def videos(folder, first=0):
    """Write a video whose name and size do not depend on what it shows."""
    return encode(folder / "a.avi", map(pattern, range(first, first + 5)), "rawvideo").parent


def test_held_out_data_is_known_by_its_content(tmp_path):
    def digest(root):
        config = load_config(str(write_config(with_videos(root), tmp_path / "job")))
        return held_out_digest(set_up(config, cuda=False))

    first = digest(videos(tmp_path / "val"))
    (tmp_path / "val/notes.txt").write_text("no video")
    (tmp_path / "list.txt").write_text("moved/a.avi")
    assert digest((tmp_path / "val").rename(tmp_path / "moved")) == digest(tmp_path / "list.txt") == first
    assert digest(videos(tmp_path / "val", first=9)) != first


def test_a_released_runs_held_out_data_is_compared_where_it_still_is(tmp_path):
    old = with_videos(videos(tmp_path / "val"))
    old["evaluation"]["max_samples"] = None

    def verdict(root):
        return compare_criteria(old, old | dict(data=with_videos(root)["data"]), None, "today's digest")

    assert verdict(videos(tmp_path / "copy")) == "same"
    assert verdict(videos(tmp_path / "other", first=9)) == "other"
    assert verdict((tmp_path / "val").rename(tmp_path / "moved")) == "unknown"


@pytest.mark.parametrize(
    ("stored", "verdict"), [(dict(assume_bt709=False), "unknown"), (dict(stride=2), "other")]
)
def test_without_a_record_only_a_switch_may_have_changed_by_its_default(tmp_path, stored, verdict):
    config = load_config(str(write_config(with_videos(videos(tmp_path / "val")), tmp_path / "job")))
    old, new = to_json(config), to_json(config)
    old["data"]["val"] |= stored
    assert compare_criteria(old, new, None, "today's digest", held_out_default_switches(config)) == verdict


def test_a_best_whose_data_is_unknown_is_set_aside_when_it_is_beaten(run):
    before, directory = contents(run / "best"), RunFolder(run).best
    with editing_record(run) as record:
        record.doubtful = ["best/step_00000003"]
    directory.discard(directory.path(3))
    assert [contents(path) for path in run.glob("set_aside/*/best")] == [
        before
    ] and not directory.newest_first()


def test_the_best_is_set_aside_for_other_videos_and_a_users_preview_too(tmp_path):
    run = tmp_path / "run"
    train(with_videos(videos(tmp_path / "val")), run, "train.stop_at=1").ok()
    best = contents(run / "best")
    preview = next(run.glob("previews/step_00000001*.png")).name.replace("00000001", "00000002")
    (run / "previews" / preview).write_text("mine")
    train(with_videos(videos(tmp_path / "other", first=9)), run, "train.stop_at=2").ok()
    (aside,) = run.glob("set_aside/*")
    assert contents(aside / "best") == best and names(run / "best") == [2]
    assert contents(aside / "previews") == {preview: b"mine"}
