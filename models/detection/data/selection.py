"""Which videos of an annotation file a data set holds, with their files and their checked actions."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ds_train.data.clips import split_fraction
from ds_train.errors import UserError, suggest
from ds_train.models.detection.data.labels import Labelled
from ds_train.models.detection.data.names import Classes, Files, Names, bare, read_names
from ds_train.models.detection.data.text import folded, listed
from ds_train.models.detection.scoring.segments import Segments

log = logging.getLogger(__name__)

IGNORED_LABEL = "ambiguous"  # THUMOS-14 marks unclear cases so.
SLACK_SECONDS = 1.0  # People round. ActivityNet's own labels overshoot by up to 0.85.


@dataclass(frozen=True)
class Found:
    labelled: Labelled
    files: list[str]
    """One in each folder."""


def without_ignored(videos: list[Labelled]) -> list[Labelled]:
    return [
        dataclasses.replace(
            video, actions=[each for each in video.actions if folded(each.label) != IGNORED_LABEL]
        )
        for video in videos
    ]


def in_subset(
    path: Path, videos: list[Labelled], subset: str | None, block_list: Names | None
) -> list[Labelled]:
    blocked = {folded(bare(name)) for name in read_names(block_list or [])}
    subsets = {video.subset for video in videos if video.subset}
    if subset is not None:
        if unplaced := [f"{each.place}: {each.name}" for each in videos if subsets and not each.subset]:
            raise UserError(listed(f"{path} puts these videos in no subset. Give each one:", unplaced))
        videos = [video for video in videos if folded(video.subset or "") == folded(subset)]
        if not videos:
            hint = (
                suggest(subset, subsets)
                if subsets
                else "It has no subsets: add that column, or use val_share."
            )
            raise UserError(f"{path} has no video in subset_name={subset!r}. {hint}")
    if not (videos := [video for video in videos if folded(bare(video.name)) not in blocked]):
        raise UserError(f"block_list leaves none of the chosen videos of {path}.")
    return videos


def with_files(path: Path, videos: list[Labelled], folders: Sequence[Files]) -> list[Found]:
    """Entries that spell one file in several ways become one."""
    found: dict[str, Found] = {}
    problems, taken = [], set()
    for video in videos:
        try:
            files = [folder.find(video.name) for folder in folders]
        except LookupError as error:
            problems.append(f"{video.place}: {error}.")
            continue
        if earlier := found.get(files[0]):
            earlier.labelled.actions.extend(video.actions)
            continue
        name = folders[0].spelling(video.name, files[0])
        taken.add(name := files[0] if name in taken else name)
        found[files[0]] = Found(dataclasses.replace(video, name=name, actions=list(video.actions)), files)
    if problems:
        raise UserError(
            listed(f"{path} names videos without a file of their own. Add it, or use block_list:", problems)
        )
    return sorted(found.values(), key=lambda each: each.labelled.name)


def own_share(path: Path, videos: list[Found], val_share: float, training: bool) -> list[Found]:
    """By a hash of each name alone, so that added videos move no other."""
    if not (
        own := [
            each for each in videos if (split_fraction("split", each.labelled.name) < val_share) != training
        ]
    ):
        raise UserError(
            f"val_share={val_share:g} leaves none of the {len(videos)} videos of {path} for "
            f"{'training' if training else 'validation'}. Change it, or give each video a subset."
        )
    return own


def checked_actions(
    path: Path, videos: Sequence[Labelled], durations: Sequence[float], classes: Classes, lenient: bool
) -> list[Segments]:
    """For each video, with the class map's spelling of each label."""
    unknown: dict[str, str] = {}
    outside, instants, result = [], [], []
    for video, duration in zip(videos, durations, strict=True):
        labels = []
        for action in video.actions:
            if (number := classes.number(action.label)) is None:
                unknown.setdefault(action.label, action.place)
            labels.append("" if number is None else classes.names[number])
            what = f"{action.place}: {action.start:g} to {action.end:g} s"
            if action.end < action.start:
                outside.append(f"{what} ends before it starts.")
            elif action.start == action.end:
                instants.append(f"{what}.")
            elif not (
                -SLACK_SECONDS <= action.start < duration and 0 < action.end <= duration + SLACK_SECONDS
            ):
                outside.append(f"{what} is outside {video.name}, which lasts {duration:g} s.")
        result.append(Segments.of([(each.start, each.end) for each in video.actions], labels))
    if unknown:
        lines = [f"{place}: {label!r}. {suggest(label, classes.names)}" for label, place in unknown.items()]
        raise UserError(listed(f"{path} has labels that are not among the classes:", lines))
    if outside and not lenient:
        is_sheet = path.suffix.lower() in (".xlsx", ".xlsm")
        hint = "\nA spreadsheet may have turned 25:30 into 25:30:00. Type 0:25:30." * is_sheet
        raise UserError(
            listed(f"{path} has actions that do not fit. Correct them, or set filter_gt=True:", outside)
            + hint
        )
    if outside:
        log.warning(
            listed(f"{path} has actions that do not fit. Only what lies in its video is learnt:", outside)
        )
    if instants:
        log.warning(listed(f"{path} has actions without length, which are left out:", instants))
    return result
