"""Coloured point clouds as binary PLY files."""

from pathlib import Path

import numpy as np
from torch import Tensor

_FIELDS = dict.fromkeys("xyz", "float") | dict.fromkeys(["red", "green", "blue", "part"], "uchar")
_TYPES = {"float": "<f4", "uchar": "u1"}


def write_cloud(path: Path, points: Tensor, colours: Tensor, parts: Tensor) -> None:
    """(n, 3) in metres, (n, 3) as uint8, and (n,) with the values of a mask file."""
    columns = [each.cpu().numpy() for each in (*points.T, *colours.T, parts)]
    rows = np.rec.fromarrays(columns, dtype=[(name, _TYPES[kind]) for name, kind in _FIELDS.items()])
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(rows)}"]
    header += [f"property {kind} {name}" for name, kind in _FIELDS.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join([*header, "end_header\n"]).encode() + rows.tobytes())
