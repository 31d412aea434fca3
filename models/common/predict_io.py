"""Which files `predict` reads, and where each result goes."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from ds_train.data import video_writer
from ds_train.data.finding import base_of, find_recordings
from ds_train.errors import Unreadable, UserError, joined_with_or
from ds_train.storage.ownership import check_output
from ds_train.storage.writing import atomic_write

log = logging.getLogger(__name__)

CODES = ".safetensors"
"""The ending of a file of latents or tokens."""


def holds_codes(path: Path) -> bool:
    return path.suffix.lower() == CODES


def find_inputs(source: Path, *, codes: bool = False) -> list[Path]:
    """The recordings that a path stands for or, with `codes`, the code files of a folder that has none."""
    try:
        return [base_of(source) / name for name in find_recordings(source)]
    except UserError:
        if codes and (found := sorted(source.rglob(f"[!.]*{CODES}"))):
            return found
        raise


def convert_each(
    source: Path,
    destination: Path,
    convert: Callable[[Path, Path], None],
    *,
    codes: bool = False,
    suffix: Callable[[Path], str] = lambda _: ".mp4",
) -> None:
    """Call `convert(input, output)` once for a file, or for each input of a collection.

    `codes` admits code files, and `suffix` gives an input's ending in an output folder.
    """

    def work(path: Path, output: Path) -> None:
        with atomic_write(output) as partial:
            convert(path, partial)

    endings = [*video_writer.SUFFIXES, *[CODES] * codes]
    process_inputs(source, find_inputs(source, codes=codes), destination, work, endings, suffix)


def process_inputs(
    source: Path,
    inputs: list[Path],
    destination: Path,
    work: Callable[[Path, Path], None],
    endings: list[str],
    suffix: Callable[[Path], str],
    beside: tuple[str, ...] = (),
) -> None:
    """Call `work(input, output)` for each. A destination with none of the `endings` is a folder.

    `beside` has the endings of further files that `work` writes under the output's name.
    """
    is_single, names_file = inputs == [source], destination.suffix.lower() in endings
    if names_file and not is_single:
        raise UserError(f"{source} is a collection, so -o must name a folder.")
    if is_single and destination.suffix and not names_file and not destination.is_dir():
        raise UserError(
            f"The ending of {destination.name} does not say what to write. "
            f"Use {joined_with_or(endings)}, or a folder."
        )
    pairs = {destination: source} if names_file else _places(source, inputs, destination, suffix)
    for output in pairs:
        for file in (output, *map(output.with_suffix, beside)):
            check_output(file)
    failed = 0
    for output, path in pairs.items():
        try:
            work(path, output)
            log.info("Wrote %s", output)
        except Unreadable as error:
            if is_single:
                raise
            failed += 1
            log.warning("%s", error)
    if failed:
        raise UserError(f"{failed} of {len(pairs)} inputs gave no output, for the reasons above.")


def _places(
    source: Path, inputs: list[Path], destination: Path, suffix: Callable[[Path], str]
) -> dict[Path, Path]:
    """Each output, with its input. What a list names outside its own folder goes by its last name."""
    base = base_of(source).resolve()
    outputs: dict[Path, Path] = {}
    for path in inputs:
        name = path.relative_to(base_of(source)) if path.is_relative_to(base_of(source)) else path
        if name.is_absolute() or ".." in name.parts or not name.parts:
            name = Path((base / name).resolve().name)
        output = destination / name.parent / f"{name.name if path.is_dir() else name.stem}{suffix(path)}"
        if os.path.lexists(output):
            raise UserError(f"{output} exists, and would be replaced. Name a new folder.")
        if outputs.setdefault(output, path) != path:
            raise UserError(f"{outputs[output]} and {path} would both be written to {output}. Rename one.")
    return outputs
