"""Describes a job to the launcher of each of its nodes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    """One line of a hostfile, which is one node of the job."""

    name: str
    """The name in the hostfile, which may be an alias that only ssh knows."""
    slots: int
    """The number of ranks, which is one for each GPU."""
    address: str
    """The name or IP address at which the other nodes reach it."""


@dataclass(frozen=True)
class Job:
    """The command that every rank runs, and how to launch it."""

    config: str
    """The path of a config file, or the name of a built-in one."""
    options: list[str]
    """Overrides of the config, as KEY=VALUE."""
    flags: list[str]
    """The other arguments of ds_train/main.py, which each rank runs."""
    restarts: int = 0
    """How many times the job may be restarted after a crash."""
    port: int = 29500
    """The port at which the ranks connect. The launcher of node n listens on `port + 1 + n`."""
