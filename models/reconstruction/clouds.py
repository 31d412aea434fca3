"""Writes coloured point clouds as binary PLY files."""

from pathlib import Path

import numpy as np
from torch import Tensor

# Each point's fields with their PLY types, and NumPy's names for those types.
_FIELDS = dict.fromkeys("xyz", "float") | dict.fromkeys(["red", "green", "blue", "part"], "uchar")
_TYPES = {"float": "<f4", "uchar": "u1"}


def write_cloud(path: Path, points: Tensor, colours: Tensor, parts: Tensor) -> None:
    """Write points (n, 3) in metres, with uint8 colours (n, 3) and the parts' mask codes (n,)."""
    columns = [column.cpu().numpy() for column in (*points.T, *colours.T, parts)]
    rows = np.rec.fromarrays(columns, dtype=[(name, _TYPES[kind]) for name, kind in _FIELDS.items()])
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(rows)}"]
    header += [f"property {kind} {name}" for name, kind in _FIELDS.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join([*header, "end_header\n"]).encode() + rows.tobytes())
