"""Two real nodes, which share only a folder and a network."""

import json
import os
import signal

import pytest

from tests.support.hosts import need, network, serve_ssh
from tests.support.jobs import checkpoints, lines, tensors, write_config
from tests.support.plain import assert_same_state, train_plainly
from tests.support.shell import SCRIPTS, finish, start, wait_for
from tests.support.toys import regression

pytestmark = pytest.mark.slow

AWKWARD = """it's a "b" [c] %h $HOME `id` *;\\"""
CONFIG = regression(train=dict(length=8), checkpoint=dict(every=2, keep=None))
RECORDER = """
import json, os, pathlib
pathlib.Path(f"environment_{os.getenv('RANK')}.json").write_text(json.dumps(dict(os.environ)))
"""


class Cluster:
    def __init__(self, folder, head, nodes):
        self.head, self.nodes, self.folder = head, nodes, folder / "my 100% project"
        self.folder.mkdir()
        self.ssh, self.run = serve_ssh(nodes, folder), self.folder / AWKWARD
        (self.folder / "recorder.py").write_text(RECORDER)
        write_config(CONFIG | dict(custom_imports=["tests.support.toys", "recorder"]), self.folder / "job")

    def launch(self, ssh, *options, slots=(1, 1), flags=(), **variables):
        """The processes whose end is the job's."""
        names = ["node-0", "node-1"] if ssh else [node.address for node in self.nodes]
        text = "".join(f"{name} slots={count}\r\n" for name, count in zip(names, slots, strict=True))
        (self.folder / "hostfile").write_text(text, encoding="utf-8-sig")
        command = [
            SCRIPTS / ("hostfile.sh" if ssh else "node.sh"),
            "hostfile",
            "job.json",
            "--work-dir",
            AWKWARD,
        ]
        command += [
            *flags,
            "--cfg-options",
            "optim.groups=[{match: 'head', lr_mult: 0.5}, {match: \"norm.bias\", frozen: True}]",
            *options,
        ]
        variables = os.environ | {"PDSH_SSH_ARGS_APPEND": self.ssh, **variables}
        return [
            start(*machine.shell, *command, cwd=self.folder, env=variables)
            for machine in ([self.head] if ssh else self.nodes)
        ]

    def assert_trained_as_one_process_does(self, *ranks):
        assert_same_state(tensors(self.run), train_plainly(CONFIG).state)
        assert [line["step"] for line in lines(self.run)] == list(range(1, 9))
        ends = checkpoints(self.run)[0], checkpoints(self.run)[-1]
        assert tuple(len(list(checkpoint.glob("rank_*"))) for checkpoint in ends) == ranks


@pytest.fixture
def cluster(tmp_path):
    need("ip", "pdsh", "ssh", "sshd")
    with network(2) as (head, *nodes):
        yield Cluster(tmp_path, head, nodes)


def test_over_pdsh_the_command_and_the_environment_arrive_whole(cluster):
    variables = dict(
        NCCL_DEBUG_FILE=AWKWARD, MINE="mine", OTHER="other", HF_TOKEN="a test's", CUDA_VISIBLE_DEVICES="7"
    )
    out, err, status = finish(*cluster.launch(True, slots=(2, 1), flags=["--export", "MINE"], **variables))
    assert status == 0 and "node-0: The run is complete" in out and "HF_TOKEN stays here" in err, out + err
    cluster.assert_trained_as_one_process_does(3, 3)
    seen = json.loads((cluster.folder / "environment_2.json").read_text())
    assert {name: seen[name] for name in variables if name in seen} == dict(
        NCCL_DEBUG_FILE=AWKWARD, MINE="mine"
    )
    assert (seen["LOCAL_RANK"], seen["MASTER_ADDR"]) == ("0", cluster.nodes[0].address)


def test_without_ssh_the_result_is_the_same(cluster):
    for out, err, status in map(finish, cluster.launch(False)):
        assert status == 0 and "Restart" not in err, out + err
    cluster.assert_trained_as_one_process_does(2, 2)


@pytest.mark.parametrize(("ssh", "victim"), [(True, 0), (False, 1)])
def test_the_job_finishes_on_the_node_that_is_left(cluster, ssh, victim):
    """Over ssh the first node crashes. Without, the second one falls silent, as when it loses power."""
    survivor, *others = cluster.launch(ssh, "task.pause=0.2")
    wait_for(lambda: checkpoints(cluster.run), survivor)
    if not ssh:
        cluster.nodes[victim].unplug()
    cluster.nodes[victim].kill()
    out, err, status = finish(survivor)
    assert status == 0 and "Going on without" in out + err and "Resuming from" in out, out + err
    assert [finish(launcher)[2] for launcher in others] == [-signal.SIGKILL] * (not ssh)
    cluster.assert_trained_as_one_process_does(2, 1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_nodes_save_and_stop_with_their_launcher(cluster, number):
    (launcher,) = cluster.launch(True, "task.pause=0.05", "train.length=5000", "checkpoint.every=None")
    wait_for((cluster.run / "metrics.jsonl").exists, launcher)
    launcher.send_signal(number)
    out, err, status = finish(launcher)
    assert status == (0 if number == signal.SIGTERM else -number), out + err
    wait_for(lambda: all(len(node.processes()) == 1 for node in cluster.nodes), timeout=40)
    assert [checkpoint.name for checkpoint in checkpoints(cluster.run)] == [
        f"step_{lines(cluster.run)[-1]['step']:08d}"
    ]


def test_a_mistake_on_one_node_ends_both_without_a_restart(cluster):
    (cluster.folder / "recorder.py").write_text(
        "import os\nif os.environ['RANK'] == '1':\n    import absent_here"
    )
    out, err, status = finish(*cluster.launch(True))
    assert status == 2 and "node-1: job.json" in out and "absent_here" in out and "Restart" not in out, (
        out + err
    )


def test_a_node_that_is_down_is_named_before_any_starts(cluster):
    cluster.nodes[1].kill()
    out, err, status = finish(*cluster.launch(True))
    assert (
        status == 2 and "node-1: ssh: connect" in err and "node-0" not in err and not cluster.run.exists()
    ), out + err


def test_stopping_a_node_that_waits_stops_the_other_too(cluster):
    names = [*(node.address for node in cluster.nodes), cluster.head.address]
    (cluster.folder / "three").write_text("".join(f"{name} slots=1\n" for name in names))
    first, second = (
        start(*node.shell, SCRIPTS / "node.sh", "three", "job.json", cwd=cluster.folder)
        for node in cluster.nodes
    )
    assert f"Waiting for {names[2]}." in second.stderr.readline()
    second.terminate()
    assert [finish(launcher, 30)[2] for launcher in (first, second)] == [143, 143] and not (
        cluster.folder / "runs"
    ).exists()
