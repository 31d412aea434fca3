"""Defines the videos and actions that an annotation file lists, whatever its format."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Action:
    """One labelled action, with its start and end in seconds."""

    start: float
    end: float
    label: str
    place: str
    """Its line, row or JSON key in the annotation file, for messages."""


@dataclass
class LabelledVideo:
    """A video as the annotation file describes it. What the file does not say is None."""

    name: str
    place: str
    """Its first line, row or JSON key in the annotation file, for messages."""
    subset: str | None = None
    duration: float | None = None
    """Its length in seconds."""
    frames: float | None = None
    actions: list[Action] = field(default_factory=list)
