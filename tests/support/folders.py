"""Record a folder's contents, and simulate a full disk."""

import resource
from contextlib import contextmanager


def contents(folder):
    """Map each path below the folder to its bytes, or to where it links."""
    return {
        str(path.relative_to(folder)): path.readlink()
        if path.is_symlink()
        else path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


@contextmanager
def files_limited_to(size):
    """Make the system refuse to let any file of this process grow beyond `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
