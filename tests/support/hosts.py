"""Simulate machines with network namespaces on a private bridge. This needs root and Debian's tools."""

import itertools
import os
import secrets
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.shell import BIN, wait_for

os.environ["PATH"] = f"{BIN}:{os.environ['PATH']}:/usr/sbin"


def need(*programs):
    """Skip the test unless it runs as root and the programs are installed.

    With DS_TRAIN_TEST_CLUSTER set, fail instead: CI installs the programs, so it must not skip.
    """
    if os.geteuid() or not all(map(shutil.which, programs)):
        (pytest.fail if os.getenv("DS_TRAIN_TEST_CLUSTER") else pytest.skip)(
            f"needs root and {', '.join(programs)}"
        )


def ip(text):
    return subprocess.run(["ip", *text.split()], check=True, capture_output=True, text=True).stdout


class Machine:
    def __init__(self, address):
        self.name, self.address, self.daemons = f"ds{secrets.token_hex(4)}", address, []
        self.shell = ["nsenter", f"--net=/run/netns/{self.name}"]
        ip(f"netns add {self.name}")
        ip(f"-n {self.name} link set lo up")

    def serve(self, *command, log, **settings):
        with Path(log).open("a") as file:
            self.daemons.append(
                subprocess.Popen([*self.shell, *map(str, command)], stdout=file, stderr=file, **settings)
            )

    def processes(self):
        return set(map(int, ip(f"netns pids {self.name}").split()))

    def unplug(self):
        ip(f"-n {self.name} link set eth0 down")

    def kill(self):
        """Kill the machine's processes, stopping them all first so that none reacts to another's death."""
        while running := self.processes():
            for number, process in itertools.product((signal.SIGSTOP, signal.SIGKILL), running):
                with suppress(ProcessLookupError):
                    os.kill(process, number)
        for daemon in self.daemons:
            daemon.wait()


@contextmanager
def network(nodes):
    """Yield a head machine, which holds the bridge, followed by `nodes` machines connected to it."""
    machines = [Machine(f"10.77.0.{number}") for number in range(1, nodes + 2)]
    head = machines[0].name
    try:
        ip(f"-n {head} link add eth0 up type bridge")
        for machine in machines[1:]:
            ip(f"-n {head} link add {machine.name} up master eth0 type veth peer eth0 netns {machine.name}")
        for machine in machines:
            ip(f"-n {machine.name} address add {machine.address}/24 dev eth0")
            ip(f"-n {machine.name} link set eth0 up")
        yield machines
    finally:
        for machine in machines:
            machine.kill()
            ip(f"netns delete {machine.name}")


def serve_ssh(nodes, folder):
    """Start sshd on each node, and return the ssh options that name the nodes node-0, node-1 and so on."""
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key := folder / "key"], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    settings = [
        f"HostKey={key}",
        f"AuthorizedKeysFile={key}.pub",
        "StrictModes=no",
        "PidFile=none",
        "UsePAM=yes",
    ]
    for node in nodes:
        node.serve(
            shutil.which("sshd"),
            "-De",
            "-f/dev/null",
            *(f"-o{setting}" for setting in settings),
            log=folder / node.name,
        )
        wait_for(lambda node=node: "listening" in (folder / node.name).read_text())
    client = [
        f"IdentityFile {key}",
        "StrictHostKeyChecking no",
        "UserKnownHostsFile /dev/null",
        "LogLevel ERROR",
    ]
    client += [f"Host node-{number}\nHostName {node.address}" for number, node in enumerate(nodes)]
    (folder / "ssh_config").write_text("\n".join(client) + "\n")
    return f"-F {folder / 'ssh_config'}"
