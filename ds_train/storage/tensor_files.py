"""safetensors files, a part at a time.

The library's writer wants all tensors in memory and copies them, and its reader maps the whole file.
"""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ds_train.errors import UserError
from ds_train.storage.json_text import parse_json_object

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
NARROW_FLOATS = {"F4": (2, 1), "F6_E2M3": (2, 3), "F6_E3M2": (3, 2)}
"""The bits of exponent and mantissa in types of less than a byte. They are read as fp8, which is exact."""
BLOCK_BYTES = 2**24
MAX_HEADER_BYTES = 10**8  # The format's own limit.


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.elements * self.dtype.itemsize


def file_order(layouts: Mapping[str, Layout]) -> list[str]:
    """The order of the tensors' bytes after `header`. Wide types come first, which keeps all aligned."""
    return sorted(layouts, key=lambda name: -layouts[name].dtype.itemsize)


def header(layouts: Mapping[str, Layout], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": dict(metadata)}
    offset = 0
    for name in file_order(layouts):
        layout = layouts[name]
        offsets = [offset, offset := offset + layout.bytes]
        entries[name] = {"dtype": DTYPE_NAMES[layout.dtype], "shape": layout.shape, "data_offsets": offsets}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def blocks(tensor: Tensor) -> Iterator[memoryview]:
    """A tensor's bytes, with at most one block of them copied from the device at a time."""
    for block in tensor.detach().contiguous().view(-1).split(BLOCK_BYTES // tensor.element_size()):
        if len(block):
            yield block.cpu().view(torch.uint8).numpy().data


class TensorFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                entries = parse_json_object(file.read(length) if length <= MAX_HEADER_BYTES else b"")
            self.metadata: dict[str, str] = entries.pop("__metadata__", None) or {}
            self._narrow = {
                name: NARROW_FLOATS[entry["dtype"]]
                for name, entry in entries.items()
                if entry["dtype"] in NARROW_FLOATS
            }
            self.layouts = {
                name: Layout(
                    tuple(entry["shape"]), DTYPES["F8_E4M3" if name in self._narrow else entry["dtype"]]
                )
                for name, entry in entries.items()
            }
            self._starts = {name: 8 + length + entry["data_offsets"][0] for name, entry in entries.items()}
            end = max((self._starts[name] + self._stored_bytes(name) for name in entries), default=0)
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UserError(
                f"{path} is not a safetensors file, or has a tensor type we do not know."
            ) from None
        if end > path.stat().st_size:
            raise UserError(f"{path} is cut short: it has {path.stat().st_size:,} of {end:,} bytes.")

    def read(self, name: str, rows: range | None = None) -> Tensor:
        """A tensor, or these rows of its first axis."""
        shape, first = self.layouts[name].shape, 0
        if name in self._narrow:
            self.read_into(data := torch.empty(self._stored_bytes(name), dtype=torch.uint8), name, 0)
            whole = _narrow_floats(data, *self._narrow[name])[: math.prod(shape)].view(shape)
            return whole if rows is None else whole[rows.start : rows.stop]
        if rows is not None:
            shape, first = (len(rows), *shape[1:]), rows.start * math.prod(shape[1:])
        tensor = torch.empty(shape, dtype=self.layouts[name].dtype)
        self.read_into(tensor.view(-1), name, first)
        return tensor

    def read_into(self, flat: Tensor, name: str, first: int) -> None:
        """Fill a CPU tensor of the stored type with the elements from `first` on."""
        done = 0
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._starts[name] + first * flat.element_size())
            done = file.readinto(flat.view(torch.uint8).numpy().data) if len(flat) else 0
        if done != flat.nbytes:
            raise UserError(
                f"{self.path} changed while it was being read. Did a running job prune it? Try again."
            )

    def _stored_bytes(self, name: str) -> int:
        if name in self._narrow:
            return math.ceil(self.layouts[name].elements * (1 + sum(self._narrow[name])) / 8)
        return self.layouts[name].bytes


def _narrow_floats(data: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor:
    """Decode floats that have neither infinity nor NaN, and lie end to end from each byte's lowest bit."""
    width = 1 + exponent_bits + mantissa_bits
    codes = torch.arange(2**width)
    exponent, mantissa = codes >> mantissa_bits & 2**exponent_bits - 1, codes & 2**mantissa_bits - 1
    power = exponent.clamp(min=1) - (2 ** (exponent_bits - 1) - 1)
    table = (1 - 2 * (codes >> width - 1)) * ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0**power
    triples = torch.nn.functional.pad(data, (0, -len(data) % 3)).view(-1, 3).int()
    words = triples[:, 0] | triples[:, 1] << 8 | triples[:, 2] << 16  # Both 4 and 6 divide their 24 bits.
    shifts = torch.arange(0, 24, width, dtype=torch.int32)
    return table[(words[:, None] >> shifts & 2**width - 1).flatten()].to(torch.float8_e4m3fn)
