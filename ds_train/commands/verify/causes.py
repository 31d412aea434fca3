"""Looks for the four usual reasons why a task does not survive sharding or a resume."""

import itertools
import os
import random
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ds_train.engine.blocks import modules_marked
from ds_train.task import Task

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
HELPER_DEPTH = 2
MOST_ITEMS, MOST_ELEMENTS = 10_000, 2**24


class Observer(TorchDispatchMode):
    def __init__(self, task: Task, dataset: object) -> None:
        super().__init__()
        self.modules = {
            f"{net}.{name}".rstrip("."): each
            for net in task.nets
            for name, each in task.nets[net].named_modules()
        }
        whole = [block for net in task.nets.values() for block in modules_marked(net, "data_dependent")]
        self.hidden = {inner for block in whole for inner in block.modules()} - set(whole)
        self.names: dict[int, str] = {}
        self.owners: dict[int, set[nn.Module]] = defaultdict(set)
        for name, module in self.modules.items():
            for own, parameter in module.named_parameters(
                recurse=module in whole or isinstance(module, nn.MultiheadAttention)
            ):
                self.names.setdefault(id(parameter), f"{name}.{own}")
                self.owners[id(parameter)].add(module)
        self.gathering = set().union(*self.owners.values()) - self.hidden
        self.holders = {type(task).__name__: task, type(dataset).__name__: dataset, **self.modules}
        for code in {type(each).__module__ for each in self.holders.values()} & sys.modules.keys():
            if code.partition(".")[0] not in ("torch", "ds_train"):
                self.holders[code] = sys.modules[code]
        for _ in range(HELPER_DEPTH):
            known = set(map(id, self.holders.values()))
            for holder, each in list(self.holders.items()):
                self.holders |= {
                    f"{holder}.{name}": value
                    for name, value in vars(each).items()
                    if _is_helper(value) and id(value) not in known
                }
        self.open: list[nn.Module] = []
        self.calls: dict[int, list[list[str]]] = defaultdict(list)
        self.outside: dict[str, None] = {}
        self.snapshots: list[dict[str, tuple[bool, int]]] = []
        self.unrepeatable: str | None = None
        self.entropy = False

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        """One micro-batch's forward pass."""
        self.calls[step].append(called := [])

        def enter(name: str, module: nn.Module) -> None:
            self.open.append(module)
            called.extend([name] * (module in self.gathering))

        def leave(*_: object) -> None:
            self.open.pop()

        with ExitStack() as hooks:
            for name, module in self.modules.items():
                hook = module.register_forward_pre_hook(
                    lambda each, _, name=name: enter(name, each), prepend=True
                )
                hooks.enter_context(hook)
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            with self:
                yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch._C._current_graph_task_id() < 0:  # A task may run a backward pass of its own.
            for each in tree_leaves((args, kwargs)):
                if id(each) in self.owners and self.owners[id(each)].isdisjoint(self.open):
                    self.outside[self.names[id(each)]] = None
        return op(*args, **kwargs or {})

    def note_attributes(self) -> None:
        """All that the task, its modules and its data set hold besides what a checkpoint does."""
        found = {}
        for holder, each in self.holders.items():
            attributes = {name: value for name, value in vars(each).items() if not name.startswith("__")}
            if isinstance(each, nn.Module):
                attributes = {name: attributes[name] for name in attributes.keys() - vars(nn.Module()).keys()}
                attributes |= {name: getattr(each, name) for name in each._non_persistent_buffers_set}
            for name, value in attributes.items():
                found[f"{holder}.{name}"] = isinstance(value, GENERATORS), _fingerprint(value)
        self.snapshots.append(found)

    def try_repeating(self, compute: Callable[[], tuple[object, Tensor]]) -> None:
        """With the same seeds, weights and buffers, the same sample and the same loss must come out.

        If they differ even between two copies of this process, no state can be the reason.
        """

        def result() -> list[int]:
            return [_fingerprint(each) for each in compute()]

        self.entropy = _in_a_copy(result) != _in_a_copy(result)
        pairs = zip(("sample", "loss"), result(), result(), strict=True)
        self.unrepeatable = next((name for name, first, second in pairs if first != second), None)

    def findings(self) -> dict[str, Any]:
        """What changes only at first is a cache."""
        first, last = self.snapshots[len(self.snapshots) // 2 - 1], self.snapshots[-1]
        changing = sorted(name for name in last if name in first and first[name] != last[name])
        return {
            "branches": list(
                dict.fromkeys(name for passes in self.calls.values() for name in _uneven(passes))
            ),
            "outside": list(self.outside),
            "generators": [name for name in changing if last[name][0]],
            "state": [name for name in changing if not last[name][0]],
            "unrepeatable": self.unrepeatable,
            "entropy": self.entropy,
        }


def _is_helper(value: object) -> bool:
    """An object of the user's own, such as a running mean or a transform."""
    package = type(value).__module__.partition(".")[0]
    foreign = package in sys.stdlib_module_names or package in ("torch", "numpy", "ds_train")
    return hasattr(value, "__dict__") and not foreign and not isinstance(value, nn.Module | type)


def _in_a_copy(work: Callable[[], object]) -> bytes:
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


def _uneven(passes: list[list[str]]) -> Iterator[str]:
    """The modules that some passes call more often than others or, if there are none, in another order."""
    for other in passes[1:]:
        ours, theirs = Counter(passes[0]), Counter(other)
        yield from (ours - theirs) + (theirs - ours) or [
            a for a, b in zip(passes[0], other, strict=True) if a != b
        ]


def _fingerprint(value: Any, depth: int = 4) -> int:
    if isinstance(value, nn.Module | nn.Parameter) or (
        isinstance(value, Tensor) and value.layout != torch.strided
    ):
        return 0
    if isinstance(value, Tensor):
        value = value.detach().flatten()[:MOST_ELEMENTS].double().numpy()
    elif isinstance(value, torch.Generator):
        value = value.get_state().numpy()
    elif isinstance(value, np.random.Generator):
        value = value.bit_generator.state
    elif isinstance(value, np.random.RandomState):
        value = value.get_state()
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        value = value.getstate()
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.flat[:MOST_ELEMENTS].tobytes())
    if isinstance(value, dict | list | tuple | set) or type(value).__name__ == "deque":
        items = itertools.islice(
            value.values() if isinstance(value, dict) else value, MOST_ITEMS * (depth > 0)
        )
        return hash((len(value), *(_fingerprint(each, depth - 1) for each in items)))
    return hash(repr(value)) if isinstance(value, int | float | str | np.generic | None) else 0
