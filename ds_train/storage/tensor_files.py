"""Reads and writes safetensors files a part at a time, to save memory.

A file is the length of its header in 8 bytes, the header as JSON, and then the bytes of all tensors. To write
a file, write `header` and then the `blocks` of each tensor in `file_order`.

The safetensors library is not used because its writer needs all tensors in memory and copies them, and its
reader maps the whole file.
"""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ds_train.deferred.mapped_files import OpenFile
from ds_train.errors import UserError
from ds_train.heartbeat import heartbeat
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
"""The exponent and mantissa bits of the types smaller than a byte. They are read as fp8, which is exact."""
BLOCK_BYTES = 2**24
MAX_HEADER_BYTES = 10**8  # This is the format's own limit.


@dataclass(frozen=True)
class Layout:
    """The shape and type of a tensor, without its values."""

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
    """Return the names in the order of their bytes in a file. Wide types come first, to keep all aligned."""
    return sorted(layouts, key=lambda name: -layouts[name].dtype.itemsize)


def header(layouts: Mapping[str, Layout], metadata: Mapping[str, str]) -> bytes:
    """Return the start of a file that holds such tensors: all that comes before their bytes."""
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
    """Yield a tensor's bytes in blocks, so that only one block at a time is copied from the device."""
    for block in tensor.detach().contiguous().view(-1).split(BLOCK_BYTES // tensor.element_size()):
        heartbeat()
        if len(block):
            yield block.cpu().view(torch.uint8).numpy().data


class TensorFile:
    """A safetensors file whose tensors are read on demand. The constructor reads only its header."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.layouts: dict[str, Layout] = {}
        self._narrow_bits: dict[str, tuple[int, int]] = {}
        try:
            with path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                entries = parse_json_object(file.read(length) if length <= MAX_HEADER_BYTES else b"")
            self.metadata: dict[str, str] = entries.pop("__metadata__", None) or {}
            for name, entry in entries.items():
                if (dtype := entry["dtype"]) in NARROW_FLOATS:
                    self._narrow_bits[name], dtype = NARROW_FLOATS[dtype], "F8_E4M3"
                self.layouts[name] = Layout(tuple(entry["shape"]), DTYPES[dtype])
            self._starts = {name: 8 + length + entry["data_offsets"][0] for name, entry in entries.items()}
            end = max((self._starts[name] + self._stored_bytes(name) for name in entries), default=0)
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UserError(f"{path} is not a safetensors file, or has an unknown tensor type.") from None
        if end > path.stat().st_size:
            raise UserError(f"{path} is cut short: it has {path.stat().st_size:,} of {end:,} bytes.")

    def read(self, name: str, rows: range | None = None) -> Tensor:
        """Read a tensor, or only these rows of its first axis."""
        shape, first = self.layouts[name].shape, 0
        if name in self._narrow_bits:
            self.read_into(data := torch.empty(self._stored_bytes(name), dtype=torch.uint8), name, 0)
            whole = _decode_narrow_floats(data, *self._narrow_bits[name])[: math.prod(shape)].view(shape)
            return whole if rows is None else whole[rows.start : rows.stop]
        if rows is not None:
            shape, first = (len(rows), *shape[1:]), rows.start * math.prod(shape[1:])
        tensor = torch.empty(shape, dtype=self.layouts[name].dtype)
        self.read_into(tensor.view(-1), name, first)
        return tensor

    def read_elements(self, name: str, elements: range) -> Tensor:
        """Read these elements of a flattened tensor, and no others."""
        if name in self._narrow_bits:
            return self.read(name).flatten()[elements.start : elements.stop : elements.step]
        return OpenFile(self.path).read(self._starts[name], self.layouts[name].dtype, elements)

    def read_into(self, flat: Tensor, name: str, first: int) -> None:
        """Fill a flat CPU tensor of the stored type with a tensor's elements from index `first` on."""
        bytes_read = 0
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._starts[name] + first * flat.element_size())
            bytes_read = file.readinto(flat.view(torch.uint8).numpy().data) if len(flat) else 0
        heartbeat()
        if bytes_read != flat.nbytes:
            raise UserError(
                f"{self.path} changed while it was being read. Did a running job prune it? Try again."
            )

    def _stored_bytes(self, name: str) -> int:
        """Return a tensor's size in the file, which for `NARROW_FLOATS` is less than its layout's."""
        if name in self._narrow_bits:
            return math.ceil(self.layouts[name].elements * (1 + sum(self._narrow_bits[name])) / 8)
        return self.layouts[name].bytes


def _decode_narrow_floats(data: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor:
    """Decode 4-bit or 6-bit floats to fp8, by looking each code up in a table of all values.

    These types have neither infinity nor NaN. They are packed without gaps, starting at each byte's lowest
    bit.
    """
    width = 1 + exponent_bits + mantissa_bits  # The highest bit is the sign.
    codes = torch.arange(2**width)
    exponent, mantissa = codes >> mantissa_bits & 2**exponent_bits - 1, codes & 2**mantissa_bits - 1
    # As in other floats, the exponent is stored with a bias, and the mantissa has a leading 1 unless the
    # exponent is 0.
    power = exponent.clamp(min=1) - (2 ** (exponent_bits - 1) - 1)
    table = (1 - 2 * (codes >> width - 1)) * ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0**power
    triples = torch.nn.functional.pad(data, (0, -len(data) % 3)).view(-1, 3).int()
    words = triples[:, 0] | triples[:, 1] << 8 | triples[:, 2] << 16  # Both 4 and 6 divide their 24 bits.
    shifts = torch.arange(0, 24, width, dtype=torch.int32)
    return table[(words[:, None] >> shifts & 2**width - 1).flatten()].to(torch.float8_e4m3fn)
