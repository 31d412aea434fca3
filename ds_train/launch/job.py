"""What every node's launcher is told."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Host:
    name: str
    slots: int
    address: str


@dataclass(frozen=True)
class Job:
    config: str
    options: list[str]
    flags: list[str] = field(default_factory=list)
    """The other arguments of main.py."""
    restarts: int = 0
    port: int = 29500
    """Of the ranks' meeting. The launchers of a cluster have the ports that follow it."""

    @property
    def arguments(self) -> list[str]:
        return [self.config, *(f"--cfg-options={option}" for option in self.options), *self.flags]
