"""Hashes a sample of a data set's files, so that the data is recognised quickly wherever it has moved."""

import hashlib
import os
from pathlib import Path

from ds_train.data.order import evenly_spaced

SAMPLED_FILES = 1024
SAMPLED_BLOCKS, SAMPLED_BLOCK_BYTES = 4, 2**16


def sampled_digest_of(paths: list[Path], budget: int = SAMPLED_FILES) -> str:
    """Hash the sizes of these files and folders, and parts of about `budget` files spread over them."""
    digest, opened = hashlib.sha256(), set(evenly_spaced(budget, len(paths)))
    for number, path in enumerate(paths):
        try:
            if path.is_file():
                digest.update(b"%d\0" % path.stat().st_size)
                digest.update(_sampled_bytes(path) if number in opened else b"")
            elif number in opened:
                inside = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
                chosen = [inside[place] for place in evenly_spaced(budget // len(opened), len(inside))]
                digest.update(f"{len(inside)} {sampled_digest_of(chosen, budget // len(opened))}".encode())
        except OSError:
            digest.update(b"unreadable")
    return digest.hexdigest()[:32]


def _sampled_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        last = max(0, path.stat().st_size - SAMPLED_BLOCK_BYTES)
        starts = sorted({last * block // (SAMPLED_BLOCKS - 1) for block in range(SAMPLED_BLOCKS)})
        return b"".join(os.pread(file.fileno(), SAMPLED_BLOCK_BYTES, start) for start in starts)
