"""Matches the names in an annotation file with classes and with files."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ds_train.data.finding import stem
from ds_train.errors import UserError, joined_with_or
from ds_train.models.detection.data.text import folded, read_text, tidy
from ds_train.storage.json_text import parse_json

Names = Path | list[str]
"""A list, or a file with one on each line or a JSON list."""

FEATURE_SUFFIXES = (".npy", ".npz", ".pt", ".csv", ".pkl")


def read_names(names: Names) -> list[str]:
    if isinstance(names, os.PathLike):
        text = read_text(Path(names))
        try:
            lines = parse_json(text) if text.lstrip().startswith("[") else text.split("\n")
        except ValueError as error:
            raise UserError(f"{names} begins like a JSON list, and is none: {error}.") from None
        names = [str(line).strip().rstrip(",;") for line in lines]  # A spreadsheet may add empty cells.
        names = [name[1:-1] if len(name) > 1 and name[0] == name[-1] == '"' else name for name in names]
    return [name for name in map(tidy, names) if name]


class Classes:
    """Without a class map they are the labels, sorted, each in its most frequent spelling."""

    def __init__(self, class_map: Names | None, labels: Iterable[str]) -> None:
        if class_map is None:
            counts = Counter(labels)
            rarest_first = sorted(counts, key=lambda label: (counts[label], label))
            self.names = sorted({folded(label): label for label in rarest_first}.values())
        else:
            self.names = read_names(class_map)
            if twice := [name for name, count in Counter(self.names).items() if count > 1]:
                raise UserError(f"class_map names {twice[0]!r} twice. Give each class one line.")
        self._numbers = {folded(name): number for number, name in enumerate(self.names)}
        self._exact = {name: number for number, name in enumerate(self.names)}

    def number(self, label: str) -> int | None:
        return self._exact[label] if label in self._exact else self._numbers.get(folded(label))


def bare(name: str) -> str:
    """Without the ending of a video or of a feature file."""
    name = name.replace("\\", "/")
    return stem(name.rpartition(".")[0] if name.lower().endswith(FEATURE_SUFFIXES) else name)


def _parts(name: str) -> list[str]:
    return [part for part in bare(name).split("/") if part not in ("", ".")] or [name]


class Files:
    """A name may differ from its file's in letter case, ending, and how many of its folders it gives."""

    def __init__(self, root: Path, files: Sequence[str], prefix: str = "", suffix: str = "") -> None:
        self.root, self.prefix, self.suffix = root, prefix, suffix
        self._count = len(files)
        # Both are keyed by folded parts: all of a file's, and each run of its last ones.
        self._by_path: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._by_tail: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for file in files:
            path = tuple(map(folded, _parts(file)))
            self._by_path[path].append(file)
            for start in range(len(path)):
                self._by_tail[path[start:]].append(file)

    def __len__(self) -> int:
        return self._count

    def find(self, name: str) -> str:
        """Return the file that shares the most last parts with a name, or raise `LookupError` with why."""
        *folders, last = _parts(name)
        wanted = [*folders, f"{self.prefix}{last}{self.suffix}"]
        path = tuple(map(folded, wanted))
        shorter = (self._by_path.get(path[start:]) for start in range(1, len(path)))
        files = self._by_tail.get(path) or next(filter(None, shorter), None)
        if not files:
            raise LookupError(f"{self.root} has no file for {'/'.join(wanted)}")

        def distance(file: str) -> tuple[bool, bool]:
            parts = _parts(file)
            return parts != wanted[-len(parts) :], Path(file).suffix.lower() != Path(name).suffix.lower()

        least = min(map(distance, files))
        best = [file for file in files if distance(file) == least]
        if best[1:]:
            raise LookupError(f"{name} may be {joined_with_or(best[:4])} in {self.root}")
        return best[0]

    def spelling(self, name: str, file: str) -> str:
        """The name as its file has it."""
        *folders, last = _parts(file)[-len(_parts(name)) :]
        return "/".join([*folders, last[len(self.prefix) : len(last) - len(self.suffix)]])
