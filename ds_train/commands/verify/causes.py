"""Watches a task train, for the four usual reasons why sharding or resuming would change its result.

1. A branch: the micro-batches of a step call different modules, so ZeRO-3's ranks gather different weights.
2. A weight is read while its module is not running, when ZeRO-3 has not gathered it.
3. Random numbers come from a generator that the loop does not seed.
4. Some state changes in training, but checkpoints do not save it.
"""

import itertools
import os
import random
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ds_train.engine.blocks import modules_marked
from ds_train.task import Task

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
ATTRIBUTE_DEPTH = 2
"""How many levels of attributes are followed in the search for objects that hold state."""
MAX_ITEMS, MAX_ELEMENTS = 10_000, 2**24
"""A fingerprint covers at most this many items of a container, and elements of an array."""


class Observer(TorchDispatchMode):
    """Collects evidence of the four causes in the plain loop. As a dispatch mode, it sees every operator."""

    def __init__(self, task: Task, dataset: object) -> None:
        super().__init__()
        self.modules = {
            f"{net}.{name}".rstrip("."): module
            for net in task.nets
            for name, module in task.nets[net].named_modules()
        }
        # ZeRO-3 gathers a `data_dependent` block as a whole, so branches inside it are safe.
        whole_blocks = [
            block for net in task.nets.values() for block in modules_marked(net, "data_dependent")
        ]
        inside_blocks = {inner for block in whole_blocks for inner in block.modules()} - set(whole_blocks)
        self.parameter_names: dict[int, str] = {}
        self.owners: dict[int, set[nn.Module]] = defaultdict(set)
        """For each parameter's id, the modules during whose call ZeRO-3 has it gathered."""
        for prefix, module in self.modules.items():
            owns_children = module in whole_blocks or isinstance(module, nn.MultiheadAttention)
            for name, parameter in module.named_parameters(recurse=owns_children):
                self.parameter_names.setdefault(id(parameter), f"{prefix}.{name}")
                self.owners[id(parameter)].add(module)
        self.gathering = set().union(*self.owners.values()) - inside_blocks
        """The modules whose call makes ZeRO-3 gather weights."""
        self.state_holders = _find_state_holders(task, dataset, self.modules)
        self.running: list[nn.Module] = []
        """The modules whose call is in progress, outermost first."""
        self.calls: dict[int, list[list[str]]] = defaultdict(list)
        """For each step and each of its micro-batches, the gathering modules that were called, in order."""
        self.read_outside: dict[str, None] = {}
        """An ordered set of the parameters that were read while none of their owners was running."""
        self.snapshots: list[dict[str, tuple[bool, int]]] = []
        """After each step, whether each attribute is a random generator, and a hash of its value."""
        self.unrepeatable: str | None = None
        """Either "sample" or "loss", if that came out differently when a micro-batch was repeated."""
        self.is_truly_random = False
        """Whether two identical processes got different results, as with a generator that the OS seeds."""

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        """Record which modules one micro-batch's forward pass calls, and which weights it reads."""
        self.calls[step].append(called := [])

        def enter(name: str, module: nn.Module, _inputs: object) -> None:
            self.running.append(module)
            if module in self.gathering:
                called.append(name)

        def leave(*_: object) -> None:
            self.running.pop()

        with ExitStack() as hooks:
            for name, module in self.modules.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, name), prepend=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            with self:
                yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an operator, and record each parameter that it gets while none of its owners is running."""
        if torch._C._current_graph_task_id() < 0:  # A backward pass that the task runs itself is skipped.
            for argument in tree_leaves((args, kwargs)):
                if id(argument) in self.owners and self.owners[id(argument)].isdisjoint(self.running):
                    self.read_outside[self.parameter_names[id(argument)]] = None
        return op(*args, **kwargs or {})

    def snapshot_attributes(self) -> None:
        """Hash every attribute of the state holders, except for what a checkpoint saves."""
        snapshot = {}
        for prefix, holder in self.state_holders.items():
            attributes = {name: value for name, value in vars(holder).items() if not name.startswith("__")}
            if isinstance(holder, nn.Module):
                attributes = {name: attributes[name] for name in attributes.keys() - vars(nn.Module()).keys()}
                attributes |= {name: getattr(holder, name) for name in holder._non_persistent_buffers_set}
            for name, value in attributes.items():
                snapshot[f"{prefix}.{name}"] = isinstance(value, GENERATORS), _fingerprint(value)
        self.snapshots.append(snapshot)

    def check_repeatability(self, compute: Callable[[], tuple[object, Tensor]]) -> None:
        """Record whether `compute` gives the same sample and loss twice.

        It should, since `compute` restores the seeds and buffers and the weights do not change. If the
        results differ even between two forks of this process, the cause is true randomness and not
        unsaved state.
        """

        def result() -> list[int]:
            return [_fingerprint(value) for value in compute()]

        self.is_truly_random = _run_in_fork(result) != _run_in_fork(result)
        pairs = zip(("sample", "loss"), result(), result(), strict=True)
        self.unrepeatable = next((name for name, first, second in pairs if first != second), None)

    def findings(self) -> dict[str, Any]:
        """Return the evidence as JSON. What changes only in the first half of the steps counts as a cache.

        The first four entries name the suspects for the four causes, in the order of this module's docstring.
        """
        halfway, last = self.snapshots[len(self.snapshots) // 2 - 1], self.snapshots[-1]
        changing = sorted(name for name in last if name in halfway and halfway[name] != last[name])
        branches = [name for passes in self.calls.values() for name in _unevenly_called(passes)]
        return {
            "branches": list(dict.fromkeys(branches)),
            "outside": list(self.read_outside),
            "generators": [name for name in changing if last[name][0]],
            "state": [name for name in changing if not last[name][0]],
            "unrepeatable": self.unrepeatable,
            "entropy": self.is_truly_random,
        }


def _find_state_holders(task: Task, dataset: object, modules: dict[str, nn.Module]) -> dict[str, object]:
    """Name all objects whose attributes could hold unsaved state.

    They are the task, the data set and the modules, the user's Python modules that define those, and the
    user's own objects that any of them refers to.
    """
    holders = {type(task).__name__: task, type(dataset).__name__: dataset, **modules}
    for python_module in {type(holder).__module__ for holder in holders.values()} & sys.modules.keys():
        if python_module.partition(".")[0] not in ("torch", "ds_train"):
            holders[python_module] = sys.modules[python_module]
    for _ in range(ATTRIBUTE_DEPTH):
        known = set(map(id, holders.values()))
        for prefix, holder in list(holders.items()):
            for name, value in vars(holder).items():
                if _is_user_object(value) and id(value) not in known:
                    holders[f"{prefix}.{name}"] = value
    return holders


def _is_user_object(value: object) -> bool:
    """Tell whether this is an object of a class of the user's, such as a running mean or a transform."""
    package = type(value).__module__.partition(".")[0]
    is_library = package in sys.stdlib_module_names or package in ("torch", "numpy", "ds_train")
    return hasattr(value, "__dict__") and not is_library and not isinstance(value, nn.Module | type)


def _run_in_fork(work: Callable[[], object]) -> bytes:
    """Run `work` in a fork of this process, and return the `repr` of its result."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, repr(work()).encode())
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    with os.fdopen(reading, "rb") as pipe:
        return pipe.read()


def _unevenly_called(passes: list[list[str]]) -> Iterator[str]:
    """Yield the modules that some passes call more often than others or, failing that, in another order."""
    for other in passes[1:]:
        first_counts, other_counts = Counter(passes[0]), Counter(other)
        differing = (first_counts - other_counts) + (other_counts - first_counts)
        yield from differing or [name for name, peer in zip(passes[0], other, strict=True) if name != peer]


def _fingerprint(value: Any, depth: int = 4) -> int:
    """Hash a value, to notice when it changes. Modules, parameters and unknown types all hash to 0."""
    is_sparse = isinstance(value, Tensor) and value.layout != torch.strided
    if is_sparse or isinstance(value, nn.Module | nn.Parameter):
        return 0
    if isinstance(value, Tensor):
        value = value.detach().flatten()[:MAX_ELEMENTS].double().numpy()
    elif isinstance(value, torch.Generator):
        value = value.get_state().numpy()
    elif isinstance(value, np.random.Generator):
        value = value.bit_generator.state
    elif isinstance(value, np.random.RandomState):
        value = value.get_state()
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        value = value.getstate()
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.flat[:MAX_ELEMENTS].tobytes())
    if isinstance(value, dict | list | tuple | set) or type(value).__name__ == "deque":
        contents = value.values() if isinstance(value, dict) else value
        items = itertools.islice(contents, MAX_ITEMS if depth > 0 else 0)
        return hash((len(value), *(_fingerprint(item, depth - 1) for item in items)))
    return hash(repr(value)) if isinstance(value, int | float | str | np.generic | None) else 0
