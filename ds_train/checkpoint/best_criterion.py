"""Decides whether a job's scores can be compared with the score of the checkpoint in best/.

They can if both come from the same metric on the same held-out data. The data is recognised by a digest (a
hash) of its content, so it may move to another folder between jobs.
"""

from collections.abc import Set
from pathlib import Path
from typing import Any, Literal

from torch.utils._pytree import tree_leaves

from ds_train.checkpoint.run_identity import differing_keys
from ds_train.config.component import to_json
from ds_train.config.schema import Config
from ds_train.config.workload import Workload
from ds_train.data.order import stable_hash
from ds_train.data.sampled_digest import sampled_digest_of


def held_out_digest(workload: Workload) -> str | None:
    """Hash the content of the data that `evaluation.best` is scored on, or return None if that is unset."""
    if (metric := workload.config.evaluation.best) is None:
        return None
    split = _split_of(metric)
    dataset, listing = workload.datasets[split], workload.dataset_summary(split)
    paths = list(_paths_in(to_json(getattr(workload.config.data, split))).values())
    digests = [sampled_digest_of(_files_in_use(path, dataset, listing["names"])) for path in paths]
    return f"{stable_hash(len(dataset), *(digests or listing['names'])):x}"


def held_out_default_switches(config: Config) -> set[str]:
    """Name the booleans left at their defaults in the data set that `evaluation.best` is scored on."""
    metric = config.evaluation.best
    return getattr(config.data, _split_of(metric)).default_switches() if metric else set()


def _files_in_use(source: Path, dataset: Any, names: list[str]) -> list[Path]:
    """Return the files that a data set uses from a folder or list file, or `[source]` if that is unknown."""
    if source.is_dir() and hasattr(dataset, "paths"):
        return [Path(path) for path in dataset.paths() if Path(path).is_relative_to(source)] or [source]
    files = [(source if source.is_dir() else source.parent) / str(name) for name in names]
    return files if files and all(map(_exists, files)) else [source]


def compare_criteria(
    old: dict[str, Any],
    new: dict[str, Any],
    old_digest: str | None,
    new_digest: str | None,
    switches: Set[str] = frozenset(),
) -> Literal["same", "other", "unknown"]:
    """Return whether two JSON configs choose the best checkpoint by the same metric on the same data.

    The digests are those of `held_out_digest`. `old_digest` is None if the run's record was missing, and the
    data is then compared at the old config's paths. In that case the answer is "unknown" if those paths are
    gone, or if only these `switches` differ, since the data set's class may have flipped a default.
    """
    if (metric := new["evaluation"]["best"]) is None:
        return "same"
    if any(old["evaluation"][key] != new["evaluation"][key] for key in ("best", "max_samples")):
        return "other"
    before, after = (config["data"][_split_of(metric)] for config in (old, new))
    new_paths = _paths_in(after)
    changed = {key.partition(".")[0] for key in differing_keys(before, after)}
    if changed_settings := changed - {name for name, _ in new_paths}:
        return "unknown" if not old_digest and changed_settings <= switches else "other"
    if old_digest:
        return "same" if old_digest == new_digest else "other"
    if not changed:
        return "same"
    if (old_paths := _paths_in(before)).keys() != new_paths.keys():
        return "unknown"
    digests = [sampled_digest_of(list(paths.values())) for paths in (old_paths, new_paths)]
    return "same" if digests[0] == digests[1] else "other"


def _split_of(metric: str) -> str:
    return "test" if metric.startswith("test") else "val"


def _paths_in(section: dict[str, Any]) -> dict[tuple[str, int], Path]:
    """Return the existing paths in a data set's arguments, keyed by argument and position within it."""
    return {
        (name, number): Path(text)
        for name, value in sorted(section.items())
        for number, text in enumerate(_strings_in(value))
        if (name == "root" or "/" in text) and _exists(Path(text))
    }


def _strings_in(value: Any) -> list[str]:
    """Return the strings in a JSON value, at any depth."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, str)]


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # The text is too long to be a path, or permission to look there is denied.
        return False
