"""The layout of a run's folder, and who may write to it."""

import errno
import fcntl
import logging
import os
import re
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ds_train.checkpoint.write import remove
from ds_train.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shelf:
    """A folder of checkpoints. What starts with a dot there is being written or removed."""

    root: Path

    def path(self, step: int) -> Path:
        return self.root / f"step_{step:08d}"

    def newest_first(self) -> list[Path]:
        found = [path for path in self.root.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
        return sorted(found, key=step_of, reverse=True)

    def prune(self, keep: int | None) -> None:
        for path in self.newest_first()[keep:] if keep else []:
            remove(path)

    def sweep(self) -> None:
        """Remove what a killed job left half done."""
        for path in self.root.glob(".step_*"):
            shutil.rmtree(path, ignore_errors=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = root / "config.json"
        self.log = root / "train.log"
        self.metrics = root / "metrics.jsonl"
        self.stop_file = root / "STOP"
        self.checkpoints = Shelf(root / "checkpoints")
        self.best = Shelf(root / "best")

    def preview_stem(self, step: int, label: str) -> Path:
        return self.root / "previews" / f"step_{step:08d}_{label}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A POSIX lock: the kernel drops it when we die, forked workers do not inherit it, and NFS has it."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            file = (self.root / ".lock").open("a+", encoding="utf-8")
        except OSError as error:
            raise UserError(
                f"work_dir {self.root} cannot be written: {error.strerror}. Choose another."
            ) from None
        with file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    file.seek(0)
                    raise UserError(
                        f"{self.root} is in use by another job ({file.read().strip()}). Stop that one, or "
                        "choose another --work-dir."
                    ) from None
                log.warning("%s has no locks, so nothing keeps a second job out of it.", self.root)
            file.truncate(0)
            print(f"process {os.getpid()} on {socket.gethostname()}", file=file, flush=True)
            yield
