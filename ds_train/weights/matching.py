"""Loads stored weights into a module as its own library would, and tells what went where.

Most tensors are copied by name, one at a time. A part that has loading code of its own gets all its tensors
at once: a transformers model renames them, and torch's hooks upgrade those of older releases.
"""

import copy
import logging
import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ds_train.storage.module_state import (
    EXTRA_STATE,
    copy_into,
    extra_state_owners,
    fits,
    saved_tensors,
    unpack_extra_state,
)
from ds_train.weights.quantised import as_module_needs
from ds_train.weights.stored import Weights

log = logging.getLogger(__name__)


@dataclass
class Fit:
    """Names are the module's, but for those that are unused."""

    loaded: list[str] = field(default_factory=list)
    mismatched: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """With the shape that the source has."""
    unused: list[str] = field(default_factory=list)


@torch.no_grad()
def load_weights(module: nn.Module, weights: Weights, *, is_ours: bool) -> Fit:
    """Load what fits. A whole file of our own holds the tensors as they were, and needs no loading code."""
    own, fit = saved_tensors(module), Fit()
    remaining = as_module_needs(weights, own)
    for prefix, part in _parts_with_loading_code(module):
        names = [name for name in remaining if name.startswith(prefix)]
        if names and not (is_ours and all(prefix + name in remaining for name in saved_tensors(part))):
            inner = _load_by_own_code(
                part, {name.removeprefix(prefix): remaining.pop(name) for name in names}
            )
            fit.loaded += [prefix + name for name in inner.loaded]
            fit.mismatched |= {prefix + name: shape for name, shape in inner.mismatched.items()}
            fit.unused += [prefix + name for name in inner.unused]
    for name, stored in remaining.items():
        if name not in own:
            fit.unused.append(name)
        elif fits(stored.layout.shape, own[name]):
            copy_into(own[name], stored.read())
            fit.loaded.append(name)
        else:
            fit.mismatched[name] = stored.layout.shape
    for name, owner in extra_state_owners(module).items():
        if name in remaining:
            owner.set_extra_state(unpack_extra_state(remaining[name].read()))
    # Older files hold constants, such as position ids, that the module now computes.
    no_loss = extra_state_owners(module).keys() | dict(module.named_buffers(remove_duplicate=False)).keys()
    fit.unused = [name for name in fit.unused if name not in no_loss]
    return fit


def _parts_with_loading_code(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost ones, each with the start of its tensors' names."""
    if (
        _is_of(module, "transformers", "PreTrainedModel")
        or _is_of(module, "diffusers", "ModelMixin")
        or type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
        or module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
    ):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _parts_with_loading_code(child, f"{prefix}{name}.")


def _is_of(module: nn.Module, library: str, base: str) -> bool:
    """Tell the class without importing its library, which may not be installed."""
    return any(kind.__name__ == base and kind.__module__.startswith(library) for kind in type(module).__mro__)


def _load_by_own_code(module: Any, weights: Weights) -> Fit:
    state: Any = OrderedDict(
        (name, unpack_extra_state(stored.read()) if name.endswith(EXTRA_STATE) else stored.read())
        for name, stored in weights.items()
    )
    if _is_of(module, "transformers", "PreTrainedModel"):
        state = _as_transformers_reads(module, state)
    elif _is_of(module, "diffusers", "ModelMixin"):
        module._fix_state_dict_keys_on_load(state)
    state._metadata = _versions(weights)
    fit = Fit()
    with ExitStack() as hooks:
        for part in module.modules():
            hooks.enter_context(part.register_load_state_dict_pre_hook(partial(_set_aside_mismatched, fit)))
        missing, fit.unused = nn.Module.load_state_dict(module, state, strict=False)
    absent = set(missing)
    fit.loaded = [name for name in saved_tensors(module) if name not in absent]
    return fit


def _versions(weights: Weights) -> dict[str, dict[str, int]]:
    """Return torch's `_metadata`, by which a module knows an older file of its own."""
    metadata = {}
    for name, stored in weights.items():
        for version in stored.versions[: name.count(".") + 1]:
            name = name.rpartition(".")[0]
            metadata[name] = {} if version is None else {"version": version}
    return metadata


def _set_aside_mismatched(fit: Fit, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """It runs after the module's own hooks, which may have resized a tensor."""
    for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if isinstance(found := state.get(prefix + name), Tensor) and found.shape != tensor.shape:
            if fits(tuple(found.shape), tensor):
                state[prefix + name] = torch.view_as_complex(found)
            elif not (tensor.ndim == 0 and found.shape == (1,)):  # torch accepts that of old files.
                fit.mismatched[prefix + name] = tuple(state.pop(prefix + name).shape)


def _as_transformers_reads(module: Any, state: dict[str, Any]) -> OrderedDict[str, Any]:
    """Return the tensors with the names and in the form that `from_pretrained` gives this class."""
    from transformers.utils import logging as their_logging

    verbosity, shows_progress = their_logging.get_verbosity(), their_logging.is_progress_bar_enabled()
    their_logging.set_verbosity_error()
    their_logging.disable_progress_bar()
    config = copy.deepcopy(module.config)
    try:
        with torch.random.fork_rng(devices=[]):
            twin, report = type(module).from_pretrained(
                None,
                config=config,
                state_dict=dict(state),
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except TypeError as error:  # A user's subclass may need further arguments. Its names then stay.
        log.debug("from_pretrained cannot build %s: %s", type(module).__name__, error)
        return OrderedDict(state)
    finally:
        their_logging.set_verbosity(verbosity)
        if shows_progress:
            their_logging.enable_progress_bar()
    read, own = _read_by_twin(twin, report, state), saved_tensors(module)
    # What the twin has no place for may still fit the module, whose user may have changed a layer. If the
    # library has renamed it, its values are not to be had, and an empty tensor gets it reported.
    for name, shape, _ in report["mismatched_keys"]:
        fits_module = name in own and tuple(shape) == own[name].shape
        read[name] = state.get(name, torch.empty(0 if fits_module else shape))
    for name in {*report["unexpected_keys"], *(state.keys() & own.keys() - twin.state_dict().keys())}:
        read[name] = state.get(name, torch.empty(0))
    return read


def _read_by_twin(twin: Any, report: dict[str, Any], state: dict[str, Any]) -> OrderedDict[str, Any]:
    """Return the twin's tensors without those that the library has initialised, under any of their names."""
    tensors = twin.state_dict(keep_vars=True)
    unreported = twin._keys_to_ignore_on_load_missing or ()
    new = {
        id(tensors[name])
        for name in (*report["missing_keys"], *(key[0] for key in report["mismatched_keys"]))
    }
    return OrderedDict(
        (name, tensor)
        for name, tensor in tensors.items()
        if id(tensor) not in new
        and (name in state or not any(re.search(pattern, name) for pattern in unreported))
    )
