"""Hashes a small sample of a data set's bytes, to recognise the data quickly even after it has moved."""

import hashlib
import os
from pathlib import Path

from ds_train.data.order import evenly_spaced

SAMPLED_FILES = 1024
SAMPLED_BLOCKS, SAMPLED_BLOCK_BYTES = 4, 2**16


def sampled_digest_of(paths: list[Path], max_files: int = SAMPLED_FILES) -> str:
    """Hash the size of every file in `paths`, and a few blocks of about `max_files` evenly spaced files.

    `paths` may hold folders. A folder that is among those chosen paths adds its number of entries, and is
    then sampled in the same way with its share of `max_files`. Any other folder adds nothing.
    """
    digest, sampled = hashlib.sha256(), set(evenly_spaced(max_files, len(paths)))
    for number, path in enumerate(paths):
        try:
            if path.is_file():
                digest.update(b"%d\0" % path.stat().st_size)
                digest.update(_sampled_bytes(path) if number in sampled else b"")
            elif number in sampled:
                share = max_files // len(sampled)
                entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
                chosen = [entries[index] for index in evenly_spaced(share, len(entries))]
                digest.update(f"{len(entries)} {sampled_digest_of(chosen, share)}".encode())
        except OSError:
            digest.update(b"unreadable")
    return digest.hexdigest()[:32]


def _sampled_bytes(path: Path) -> bytes:
    """Read `SAMPLED_BLOCKS` blocks, evenly spaced from the start of a file to its end."""
    with path.open("rb") as file:
        last_start = max(0, path.stat().st_size - SAMPLED_BLOCK_BYTES)
        starts = sorted({last_start * block // (SAMPLED_BLOCKS - 1) for block in range(SAMPLED_BLOCKS)})
        return b"".join(os.pread(file.fileno(), SAMPLED_BLOCK_BYTES, start) for start in starts)
