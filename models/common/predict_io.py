"""Finds the input files of `ds-train predict`, chooses and checks output paths, and writes latent files.

A source is one input, or a collection of them: a folder or a list file. A recording is a video, a folder of
numbered pictures or an HDF5 file. A latent file holds the latents or tokens that a model encoded a video to.
"""

import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch

from ds_train.data import video_writer
from ds_train.data.finding import base_of, find_recordings
from ds_train.errors import Unreadable, UserError, joined_with_or
from ds_train.storage.ownership import check_output
from ds_train.storage.tensor_files import Layout, blocks, header
from ds_train.storage.writing import atomic_write

log = logging.getLogger(__name__)

LATENT_SUFFIX = ".safetensors"
"""The suffix of a latent file."""


def is_latent_file(path: Path) -> bool:
    return path.suffix.lower() == LATENT_SUFFIX


def write_latent_file(
    path: Path,
    name: str,
    layout: Layout,
    parts: Iterable[torch.Tensor],
    times: np.ndarray | None,
    **metadata: float,
) -> None:
    """Write the tensor `name` from its consecutive `parts`, and the frames' `times` if there are any."""
    layouts = {name: layout}
    if times is not None:
        layouts["times"] = Layout(times.shape, torch.float64)
    with path.open("wb") as file:
        file.write(header(layouts, {key: str(value) for key, value in metadata.items()}))
        if times is not None:  # The header puts tensors of wider types first.
            file.writelines(blocks(torch.from_numpy(times).double()))
        for part in parts:
            file.writelines(blocks(part))


def find_inputs(source: Path, *, with_latents: bool = False) -> list[Path]:
    """List the recordings in `source`. If there are none and `with_latents` is set, list its latent files."""
    try:
        return [base_of(source) / name for name in find_recordings(source)]
    except UserError:
        if with_latents and (found := sorted(source.rglob(f"[!.]*{LATENT_SUFFIX}"))):
            return found
        raise


def convert_recordings(
    source: Path,
    destination: Path,
    convert: Callable[[Path, Path], None],
    *,
    with_latents: bool = False,
    suffix_for: Callable[[Path], str] = lambda _: ".mp4",
) -> None:
    """Call `convert(input, output)` for every input in `source`, and write each output atomically.

    `with_latents` allows latent files as inputs and outputs. When `destination` is a folder,
    `suffix_for(input)` gives the suffix of that input's output file.
    """

    def work(path: Path, output: Path) -> None:
        with atomic_write(output) as partial:
            convert(path, partial)

    file_suffixes = [*video_writer.SUFFIXES, *([LATENT_SUFFIX] if with_latents else [])]
    process_inputs(
        source, find_inputs(source, with_latents=with_latents), destination, work, file_suffixes, suffix_for
    )


def process_inputs(
    source: Path,
    inputs: list[Path],
    destination: Path,
    work: Callable[[Path, Path], None],
    file_suffixes: list[str],
    suffix_for: Callable[[Path], str],
    extra_suffixes: tuple[str, ...] = (),
) -> None:
    """Call `work(input, output)` for every input, after checking that all outputs may be written.

    `destination` is a file if it has one of the `file_suffixes`. Otherwise it is a folder, in which
    `suffix_for(input)` ends each output's name. `extra_suffixes` are those of further files that `work`
    writes beside its output. An unreadable input of a collection is skipped, and causes an error at the end.
    """
    is_single, to_file = inputs == [source], destination.suffix.lower() in file_suffixes
    if to_file and not is_single:
        raise UserError(f"{source} is a collection, so -o must name a folder.")
    if is_single and destination.suffix and not to_file and not destination.is_dir():
        raise UserError(
            f"The ending of {destination.name} does not say what to write. "
            f"Use {joined_with_or(file_suffixes)}, or a folder."
        )
    input_by_output = (
        {destination: source} if to_file else _plan_outputs(source, inputs, destination, suffix_for)
    )
    for output in input_by_output:
        for file in (output, *map(output.with_suffix, extra_suffixes)):
            check_output(file)
    failed = 0
    for output, path in input_by_output.items():
        try:
            work(path, output)
            log.info("Wrote %s", output)
        except Unreadable as error:
            if is_single:
                raise
            failed += 1
            log.warning("%s", error)
    if failed:
        raise UserError(f"{failed} of {len(input_by_output)} inputs gave no output, for the reasons above.")


def _plan_outputs(
    source: Path, inputs: list[Path], destination: Path, suffix_for: Callable[[Path], str]
) -> dict[Path, Path]:
    """Map each output path to its input. The outputs mirror the inputs' folders below `destination`.

    An input that a list file names outside the list file's folder keeps only its last name. In a
    folder no existing file is replaced, not even an earlier output.
    """
    base = base_of(source).resolve()
    outputs: dict[Path, Path] = {}
    for path in inputs:
        name = path.relative_to(base_of(source)) if path.is_relative_to(base_of(source)) else path
        if name.is_absolute() or ".." in name.parts or not name.parts:
            name = Path((base / name).resolve().name)
        output = destination / name.parent / f"{name.name if path.is_dir() else name.stem}{suffix_for(path)}"
        if os.path.lexists(output):
            raise UserError(f"{output} exists, and would be replaced. Name a new folder.")
        if outputs.setdefault(output, path) != path:
            raise UserError(f"{outputs[output]} and {path} would both be written to {output}. Rename one.")
    return outputs
