"""Helps the families' original.py files to read other projects' state dicts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def model_state(content: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a file's state dict: its entry "model" if it has one, and otherwise the whole `content`.

    An entry that is no mapping gives an empty state dict.
    """
    state = content["model"] if "model" in list(content) else content  # Listing the keys reads no tensor.
    return state if isinstance(state, Mapping) else {}


def join_qkv(weights: dict[str, Tensor]) -> None:
    """Replace each attention layer's query, key and value tensors with one "qkv" tensor, in place.

    Hugging Face's transformers has three linear layers where our attention has one.
    """
    for name in [name for name in weights if name.endswith((".attn.query.weight", ".attn.query.bias"))]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = torch.cat(parts)
