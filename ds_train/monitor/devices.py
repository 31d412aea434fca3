"""Lists the memory and the peak speed of common NVIDIA GPUs, from the maker's specifications."""

import re
from typing import NamedTuple


class Card(NamedTuple):
    gib: float
    """Its memory, in GiB."""
    tflops: float
    """The peak TFLOP/s for dense matrix products in half precision, with fp32 accumulation."""


CARDS = {
    "V100": Card(16, 125),
    "V100 32GB": Card(32, 125),
    "T4": Card(15, 65),
    "A10": Card(22.5, 125),
    "A40": Card(45, 150),
    "A100": Card(40, 312),
    "A100 40GB": Card(40, 312),
    "A100 80GB": Card(80, 312),
    "L4": Card(22.5, 121),
    "L40": Card(45, 181),
    "L40S": Card(45, 362),
    "H100": Card(79.6, 989),
    "H100 PCIe": Card(79.6, 756),
    "H100 NVL": Card(93.6, 835),
    "H200": Card(140, 989),
    "H200 NVL": Card(140, 835),
    "B200": Card(179, 2250),
    "A6000": Card(48, 155),
    "3090": Card(24, 71),
    "4090": Card(24, 165),
}


def find_card(name: str) -> Card | None:
    """Look up a GPU by a name such as `nvidia-smi`'s "NVIDIA A100-SXM4-80GB". The most specific entry wins.

    Slices of a partitioned GPU (MIG) and laptop GPUs count as unknown.
    """
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    matches = [known for known in CARDS if set(known.lower().split()) <= words]
    return CARDS[max(matches, key=len)] if matches and not words & {"mig", "laptop"} else None
