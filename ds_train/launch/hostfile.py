"""Reads DeepSpeed's hostfile strictly, so that no job starts on fewer nodes than its user meant."""

import re
from pathlib import Path

from ds_train.errors import UserError
from ds_train.launch.job import Host

MAX_BYTES = 2**20
MAX_SLOTS = 1024
_LINE = re.compile(
    r"(\w[\w.-]*)[\s,;]+slots\s*=\s*([0-9]{1,9})(?:[\s,;]+max[_-]slots\s*=\s*\d+)?", re.I | re.A
)
"""Matches a line such as "node-1 slots=8", and captures the host and its slots. `max_slots` is ignored."""


def read_hostfile(path: Path) -> list[Host]:
    """Return the file's hosts in order, or raise `UserError` with the faulty lines."""
    hosts: dict[str, tuple[int, Host]] = {}  # The line number and the host, by its name in lower case.
    problems = []
    for number, line in enumerate(_text(path).splitlines(), 1):
        if not (entry := " ".join(line.partition("#")[0].split()).strip(" ,;")):
            continue
        if not (match := _LINE.fullmatch(entry)):
            problem = f"expected a host and its GPUs, as in 'node-1 slots=8', and got {line[:80]!r}"
        elif not 0 < int(match[2]) <= MAX_SLOTS:
            problem = f"slots must be from 1 to {MAX_SLOTS}. To leave {match[1]} out, put # before it"
        elif match[1].lower() in hosts:
            problem = f"{match[1]} is in line {hosts[match[1].lower()][0]} too"
        else:
            hosts[match[1].lower()] = number, Host(match[1], int(match[2]), address=match[1])
            continue
        problems.append(f"{path}, line {number}: {problem}.")
    if "localhost" in hosts and len(hosts) > 1:
        problems.append(
            f"{path}, line {hosts['localhost'][0]}: the others cannot reach localhost. Use its name."
        )
    if problems or not hosts:
        raise UserError(
            "\n".join(problems[:20]) or f"{path} names no host. Add lines such as 'node-1 slots=8'."
        )
    return [host for _, host in hosts.values()]


def _text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(
            f"The hostfile {path} cannot be read: {error.strerror}. It has a line such as 'node-1 slots=8' "
            "for each node."
        ) from None
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as such.") from None
    if len(text) > MAX_BYTES:
        raise UserError(f"{path} is over 1 MiB, which is too large for a hostfile.")
    return text
