"""Starts a launcher on every node, and relays their output and our signals.

It uses pdsh, a program that runs one command on many hosts over ssh.
"""

import dataclasses
import json
import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ds_train.errors import UserError, run_command
from ds_train.launch.job import Host, Job
from ds_train.launch.node import Node
from ds_train.signals import REQUEUE_STATUS, die_with_parent, on_stop_signals

log = logging.getLogger(__name__)

FORWARDED_VARIABLE = re.compile(
    r"(LD_LIBRARY_)?PATH|LANG|LC_ALL|TZ|XDG_CACHE_HOME|(?i:(https?|no)_proxy)|CUDA_(?!VISIBLE_DEVICES).*"
    r"|(PYTHON|PYTORCH|TORCH|NCCL_|GLOO_|UCX_|FI_|CUBLAS_|CUDNN_|TRITON_|OMP_|MKL_|OPENBLAS_|DS_|HF_|WANDB_).*"
)
"""Matches the environment variables that the nodes inherit: paths, locale, proxies and library settings."""
SECRET_VARIABLE = re.compile(r".*_(KEY|TOKEN|SECRET|PASSWORD)")
"""Matches the variables that hold secrets, which are forwarded only if `--export` names them."""
SSH_OPTIONS = "-o BatchMode=yes -o ConnectTimeout=20 -o ServerAliveInterval=15"
CONTROL_PREFIX = "ds-train-node"
"""The first word of the lines in which a node reports its process id, its address or its exit status."""


def run_over_ssh(hosts: Sequence[Host], job: Job, exported: Sequence[str]) -> int:
    """Run a job on these hosts, and return its exit status. `exported` names further variables to pass."""
    if not shutil.which("pdsh"):
        raise UserError("Starting other nodes needs pdsh here. Install it, or run --no-ssh on each node.")
    variables, hosts = _environment(exported), _with_addresses(hosts)
    description = json.dumps([dataclasses.asdict(job), [dataclasses.astuple(host) for host in hosts]])
    words = ["env", *variables, sys.executable, "-u", "-P", "-m", "ds_train.launch.remote", description]
    processes: dict[str, int] = {}  # The process id of each running launcher, by host.
    statuses: dict[str, int] = {}  # The exit status of each launcher that has ended.
    signals: list[int] = []

    def send(number: int, names: Sequence[str]) -> None:
        if names:
            cases = "".join(f"{shlex.quote(name)}) kill -{number} {processes[name]};;" for name in names)
            list(_pdsh(names, ["sh", "-c", f'case "$0" in {cases} esac'], "%h"))

    def forward(number: int) -> None:
        signals.append(number)
        send(number, list(processes))

    on_stop_signals(forward)
    for name, line in _pdsh([host.name for host in hosts], words, "%h"):
        if not (control := re.fullmatch(rf"{CONTROL_PREFIX} (started|ended) (\d+)", line)):
            print(f"{name}: {line}" if name else line, flush=True)
        elif control[1] == "started":
            processes[name] = int(control[2])
            if signals:
                send(signals[-1], [name])
        else:
            statuses[name] = int(control[2])
            processes.pop(name, None)
    # The job is done if any node saw it to its end: the others were lost on the way.
    return next((code for code in (REQUEUE_STATUS, 0, UserError.exit_status) if code in statuses.values()), 1)


def _environment(exported: Sequence[str]) -> list[str]:
    """Return the variables to set on the nodes, as NAME=VALUE."""
    if absent := [name for name in exported if name not in os.environ]:
        raise UserError(
            f"--export: {', '.join(absent)} is not set here. Give names, and set them beforehand."
        )
    names = {name for name in os.environ if FORWARDED_VARIABLE.fullmatch(name)}
    if secrets := sorted(name for name in names if SECRET_VARIABLE.fullmatch(name) and name not in exported):
        log.warning(
            "%s stays here, since `ps` would show it to others. Log in on the nodes, or use --export.",
            ", ".join(secrets),
        )
    return [f"{name}={os.environ[name]}" for name in sorted(names.difference(secrets).union(exported))]


def _with_addresses(hosts: Sequence[Host]) -> list[Host]:
    """Check that each host can run the job, and fill in its address, since a name may be an ssh alias."""
    output: dict[str, list[str]] = {host.name: [] for host in hosts}
    script = f'"$0" -P -c "import ds_train" && echo {CONTROL_PREFIX} $SSH_CONNECTION'
    for name, line in _pdsh(list(output), ["sh", "-c", script, sys.executable]):
        output.get(name, []).append(line)
    # SSH_CONNECTION has the client's address and port, and then the host's.
    found = {
        name: line.split()[3] for name in output for line in output[name] if line.startswith(CONTROL_PREFIX)
    }
    if problems := [
        f"  {name}: {' '.join(output[name][-2:]) or 'no answer'}" for name in output if name not in found
    ]:
        needs = f"Each node needs ssh without a password, the folder {Path.cwd()}, and {sys.executable}:"
        raise UserError("\n".join([needs, *problems]))
    # Neither a loopback address nor IPv6 would serve the others.
    usable = {name: ip for name, ip in found.items() if re.fullmatch(r"(?!127\.)[\d.]+", ip)}
    return [dataclasses.replace(host, address=usable.get(host.name, host.name)) for host in hosts]


def _pdsh(names: Sequence[str], words: Sequence[str], last: str = "") -> Iterator[tuple[str, str]]:
    """Run a command on these hosts, and yield (host, line) of its output.

    `last` is a final argument, and the only one in which pdsh replaces %h with the host's name.
    """
    command = f"cd {shlex.quote(str(Path.cwd()))} && exec {shlex.join(words)}".replace("%", "%%")
    settings = {"PDSH_SSH_ARGS_APPEND": f"{os.getenv('PDSH_SSH_ARGS_APPEND', '')} {SSH_OPTIONS}"}
    with subprocess.Popen(
        ["pdsh", "-R", "ssh", "-K", "-f", str(len(names)), "-w", ",".join(names), f"{command} {last}"],
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="backslashreplace",
        start_new_session=True,  # Ctrl-C is for us to pass on.
        preexec_fn=die_with_parent,
    ) as pdsh:
        for line in pdsh.stdout or []:
            name, _, text = line.rstrip("\n").partition(": ")
            yield (name, text) if name in names else ("", line.rstrip("\n"))


def _run_node(description: str, name: str) -> int:
    """Run the job as the node `name`. This is what pdsh starts on each node."""
    job, listed = json.loads(description)
    hosts = [Host(*fields) for fields in listed]

    def run() -> int:
        node = Node(Job(**job), hosts, [host.name for host in hosts].index(name))
        threading.Thread(target=_stop_at_hang_up, daemon=True).start()
        print(CONTROL_PREFIX, "started", os.getpid(), flush=True)
        return node.run()

    status = run_command(run)
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), f"{CONTROL_PREFIX} ended {status}\n".encode())
    return status


def _stop_at_hang_up() -> None:
    """Stop the job when pdsh or the connection ends, since nobody could stop it afterwards."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    sys.exit(_run_node(*sys.argv[1:]))
