"""Describes a job to the launcher of each of its nodes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    name: str
    slots: int
    """The number of ranks, which is one for each GPU."""
    address: str


@dataclass(frozen=True)
class Job:
    config: str
    options: list[str]
    """Overrides of the config, as KEY=VALUE."""
    flags: list[str]
    """The other arguments of main.py."""
    restarts: int = 0
    port: int = 29500
    """The port at which the ranks connect. The nodes' launchers listen on the ports that follow it."""
