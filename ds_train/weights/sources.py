"""Finds out what a path or name stands for, and opens it."""

import logging
from functools import partial
from pathlib import Path

from ds_train.checkpoint import manifest
from ds_train.checkpoint.folder import CheckpointDir, RunFolder
from ds_train.checkpoint.manifest import Damaged
from ds_train.checkpoint.read import Checkpoint
from ds_train.errors import UserError
from ds_train.storage.hub import fetch
from ds_train.weights import export
from ds_train.weights.deepspeed_format import find_native, read_native
from ds_train.weights.foreign import from_weights, read_files, read_json, weight_files
from ds_train.weights.stored import StoredModel, StoredTensor, Weights, in_safetensors, predict_options_of

log = logging.getLogger(__name__)

PIPELINE = "model_index.json"


def checkpoint_candidates(path: Path) -> list[Path]:
    """Our checkpoints that a path stands for, newest first. It is one, a folder of them, or a run."""
    if not (found := _candidates(path)):
        raise UserError(
            f"{path} is no ds-train checkpoint, and holds none. For other weights, use init_from."
        )
    return found


def _candidates(path: Path) -> list[Path]:
    if (path / manifest.NAME).is_file() or any(path.glob("rank_*.safetensors")):
        return [path]
    # A DeepSpeed checkpoint's tag may look like one of our names.
    found = CheckpointDir(path).newest_first() or RunFolder(path).checkpoints.newest_first()
    return [] if found and find_native(found[0]) else found


def open_model(name: str | Path) -> StoredModel:
    """A run, a checkpoint of ours or DeepSpeed's, an export, a file of weights, or a Hugging Face name."""
    path = Path(name).expanduser()
    if (
        fetch(str(name), [export.CONFIG, PIPELINE]) / PIPELINE
    ).is_file():  # Before its many gigabytes are downloaded.
        raise UserError(f"{name} is a pipeline of several models. Name one, such as {name}/vae.")
    if not path.exists():
        path = _download(str(name))
    if candidates := _candidates(path):
        return _from_checkpoint(_newest_whole(candidates))
    folder = path if path.is_dir() else path.parent
    config = read_json(folder / export.BESIDE_FOREIGN) or read_json(folder / export.CONFIG)
    if path.is_dir() and (native := find_native(path)):
        return from_weights(native, read_native(native))
    files = weight_files(path)
    if config and config.get("format") == export.FORMAT and files[0].suffix == ".safetensors":
        return export.read_export(path, config, in_safetensors(files))
    return read_files(files)


def _newest_whole(candidates: list[Path]) -> Checkpoint:
    try:
        checkpoint = Checkpoint(candidates[0])
        checkpoint.verify()
    except Damaged as error:
        if len(candidates) == 1:
            raise
        log.warning("%s Trying the one before.", error)
        return _newest_whole(candidates[1:])
    return checkpoint


def _from_checkpoint(checkpoint: Checkpoint) -> StoredModel:
    def weights(net: str, kind: str) -> Weights:
        keys = checkpoint.keys(net, kind).items()
        return {
            name: StoredTensor(checkpoint.layouts[key], partial(checkpoint.tensor, key)) for name, key in keys
        }

    content = checkpoint.manifest
    nets = {net: weights(net, "weights") for net in content.nets}
    ema = {net: averaged for net in content.nets if (averaged := weights(net, "ema"))}
    predict_options = predict_options_of(content.config) | content.predict_options
    return StoredModel(
        checkpoint.path,
        nets,
        ema,
        content.config,
        content.progress.step,
        is_ours=True,
        predict_options=predict_options,
        origin=content.origin,
    )


def _download(name: str) -> Path:
    """Fetch only the first kind of weights that the folder has. A trainer's also holds its optimizer."""
    for wanted in (["*.safetensors"], ["*model*.bin"], ["*.ckpt", "*.bin", "*.pt", "*.pth"]):
        folder = fetch(name, [export.CONFIG, export.BESIDE_FOREIGN, "*.index.json", *wanted])
        if any(any(folder.glob(pattern)) for pattern in wanted):
            break
    return folder
