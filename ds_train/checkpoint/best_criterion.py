"""Decides whether a job's scores can be compared with those of the best checkpoint so far."""

from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any, Literal

from ds_train.checkpoint.run_identity import differing_keys
from ds_train.config.component import to_json
from ds_train.config.schema import Config
from ds_train.config.workload import Workload
from ds_train.data.order import stable_hash
from ds_train.data.sampled_digest import sampled_digest_of


def held_out_digest(workload: Workload) -> str | None:
    """Hash the data that `evaluation.best` is scored on by its content, which a move does not change."""
    if (metric := workload.config.evaluation.best) is None:
        return None
    split = _split(metric)
    dataset, listing = workload.datasets[split], workload.listing(split)
    places = list(_paths_in(to_json(getattr(workload.config.data, split))).values())
    digests = [sampled_digest_of(_files_in_use(place, dataset, listing["names"])) for place in places]
    return f"{stable_hash(len(dataset), *(digests or listing['names'])):x}"


def defaulted_arguments(config: Config) -> set[str]:
    """Name the arguments of the held-out set for `evaluation.best` that are at their defaults."""
    return getattr(config.data, _split(metric)).defaulted() if (metric := config.evaluation.best) else set()


def _files_in_use(place: Path, dataset: Any, names: list[str]) -> list[Path]:
    """Narrow a folder or a list file down to the data set's own files, if it tells which those are."""
    if place.is_dir() and hasattr(dataset, "paths"):
        return [Path(path) for path in dataset.paths() if Path(path).is_relative_to(place)] or [place]
    named = [(place if place.is_dir() else place.parent) / str(name) for name in names]
    return named if named and all(map(_exists, named)) else [place]


def compare(
    old: dict[str, Any],
    new: dict[str, Any],
    old_digest: str | None,
    new_digest: str | None,
    defaulted: Set[str] = frozenset(),
) -> Literal["same", "other", "unknown"]:
    """Tell whether two JSON configs choose the best checkpoint by the same metric on the same data.

    `old_digest` is None if the run's record was missing. Then a difference in the `defaulted` arguments of
    the data set may only be a default that its class has changed, and the answer is "unknown".
    """
    if (metric := new["evaluation"]["best"]) is None:
        return "same"
    if any(old["evaluation"][key] != new["evaluation"][key] for key in ("best", "max_samples")):
        return "other"
    before, after = (config["data"][_split(metric)] for config in (old, new))
    places = _paths_in(after)
    changed = {key.partition(".")[0] for key in differing_keys(before, after)}
    if settings := changed - {name for name, _ in places}:
        return "unknown" if not old_digest and settings <= defaulted else "other"
    if old_digest:
        return "same" if old_digest == new_digest else "other"
    if not changed:
        return "same"
    if (earlier := _paths_in(before)).keys() != places.keys():
        return "unknown"
    digests = [sampled_digest_of(list(paths.values())) for paths in (earlier, places)]
    return "same" if digests[0] == digests[1] else "other"


def _split(metric: str) -> str:
    return "test" if metric.startswith("test") else "val"


def _paths_in(section: dict[str, Any]) -> dict[tuple[str, int], Path]:
    """Find the files and folders that a data set's arguments name, by argument and place in it."""
    return {
        (name, number): Path(text)
        for name, value in sorted(section.items())
        for number, text in enumerate(_texts(value))
        if (name == "root" or "/" in text) and _exists(Path(text))
    }


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # A name that is too long to be a path, or a place where we may not look.
        return False
