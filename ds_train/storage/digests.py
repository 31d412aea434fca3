"""Hashes the content of files."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from ds_train.storage.workers import report_alive

BLOCK_BYTES = 2**22


def digest_of(paths: Iterable[Path]) -> str:
    """Hash every byte of these files, and return 32 hexadecimal digits."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                digest.update(block)
                report_alive()
            digest.update(b"%d\0" % file.tell())
    return digest.hexdigest()[:32]
