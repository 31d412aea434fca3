"""What an annotation file says, whatever its format."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Action:
    start: float
    end: float
    label: str
    place: str
    """Where the file has it."""


@dataclass
class Labelled:
    """A video. Times are in seconds."""

    name: str
    place: str
    subset: str | None = None
    duration: float | None = None
    frames: float | None = None
    actions: list[Action] = field(default_factory=list)
