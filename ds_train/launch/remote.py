"""Starts a launcher on every node through pdsh, and relays their output and our signals.

DeepSpeed's own runner loses quotes on the way, kills ranks 30 seconds into a save, and stops them by name.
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

PASSED = re.compile(
    r"(LD_LIBRARY_)?PATH|LANG|LC_ALL|TZ|XDG_CACHE_HOME|(?i:(https?|no)_proxy)|CUDA_(?!VISIBLE_DEVICES).*"
    r"|(PYTHON|PYTORCH|TORCH|NCCL_|GLOO_|UCX_|FI_|CUBLAS_|CUDNN_|TRITON_|OMP_|MKL_|OPENBLAS_|DS_|HF_|WANDB_).*"
)
SECRET = re.compile(r".*_(KEY|TOKEN|SECRET|PASSWORD)")
SSH_OPTIONS = "-o BatchMode=yes -o ConnectTimeout=20 -o ServerAliveInterval=15"
MARK = "ds-train-node"


def run_over_ssh(hosts: Sequence[Host], job: Job, exported: Sequence[str]) -> int:
    if not shutil.which("pdsh"):
        raise UserError("Starting other nodes needs pdsh here. Install it, or run --no-ssh on each node.")
    variables, hosts = _environment(exported), _reached(hosts)
    plan = json.dumps([dataclasses.asdict(job), [dataclasses.astuple(host) for host in hosts]])
    words = ["env", *variables, sys.executable, "-u", "-P", "-m", "ds_train.launch.remote", plan]
    processes: dict[str, int] = {}
    statuses: dict[str, int] = {}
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
        if not (news := re.fullmatch(rf"{MARK} (started|ended) (\d+)", line)):
            print(f"{name}: {line}" if name else line, flush=True)
        elif news[1] == "started":
            processes[name] = int(news[2])
            if signals:
                send(signals[-1], [name])
        else:
            statuses[name] = int(news[2])
            processes.pop(name, None)
    # The job is done if any node saw it to its end: the others were lost on the way.
    return next((each for each in (REQUEUE_STATUS, 0, UserError.exit_status) if each in statuses.values()), 1)


def _environment(exported: Sequence[str]) -> list[str]:
    if absent := [name for name in exported if name not in os.environ]:
        raise UserError(
            f"--export: {', '.join(absent)} is not set here. Give names, and set them beforehand."
        )
    names = {name for name in os.environ if PASSED.fullmatch(name)}
    if kept := sorted(name for name in names if SECRET.fullmatch(name) and name not in exported):
        log.warning(
            "%s stays here, since `ps` would show it to others. Log in on the nodes, or use --export.",
            ", ".join(kept),
        )
    return [f"{name}={os.environ[name]}" for name in sorted(names.difference(kept).union(exported))]


def _reached(hosts: Sequence[Host]) -> list[Host]:
    """With the addresses at which ssh finds them: a name may be an alias that only ssh knows."""
    said: dict[str, list[str]] = {host.name: [] for host in hosts}
    script = f'"$0" -P -c "import ds_train" && echo {MARK} $SSH_CONNECTION'
    for name, line in _pdsh(list(said), ["sh", "-c", script, sys.executable]):
        said.get(name, []).append(line)
    found = {name: line.split()[3] for name in said for line in said[name] if line.startswith(MARK)}
    if problems := [
        f"  {name}: {' '.join(said[name][-2:]) or 'no answer'}" for name in said if name not in found
    ]:
        needs = f"Each node needs ssh without a password, the folder {Path.cwd()}, and {sys.executable}:"
        raise UserError("\n".join([needs, *problems]))
    # Neither a loopback address nor IPv6 would serve the others.
    usable = {name: each for name, each in found.items() if re.fullmatch(r"(?!127\.)[\d.]+", each)}
    return [dataclasses.replace(host, address=usable.get(host.name, host.name)) for host in hosts]


def _pdsh(names: Sequence[str], words: Sequence[str], last: str = "") -> Iterator[tuple[str, str]]:
    """The lines that the hosts print, each with its host. Only in `last` does pdsh replace %h."""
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


def _serve(plan: str, name: str) -> int:
    """What pdsh starts on a node."""
    job, listed = json.loads(plan)
    hosts = [Host(*each) for each in listed]

    def run() -> int:
        node = Node(Job(**job), hosts, [host.name for host in hosts].index(name))
        threading.Thread(target=_stop_at_hang_up, daemon=True).start()
        print(MARK, "started", os.getpid(), flush=True)
        return node.run()

    status = run_command(run)
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), f"{MARK} ended {status}\n".encode())
    return status


def _stop_at_hang_up() -> None:
    """Our input ends with pdsh or the connection. Nobody could stop the job then, so it saves and exits."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    sys.exit(_serve(*sys.argv[1:]))
