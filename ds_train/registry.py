"""The names that a config's `type` keys can take."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from mmengine.registry import Registry

from ds_train.errors import UserError, suggest

FAMILIES = "ds_train.models"


class LazyRegistry(Registry):
    """An mmengine registry that imports its built-in entries when they are first needed.

    `supplied` names the constructor arguments that the trainer passes, which a config cannot set.
    """

    def __init__(self, name: str, *, built_in: str | None = None, supplied: tuple[str, ...] = ()) -> None:
        super().__init__(name, scope="ds_train")
        self.built_in = built_in
        self.supplied = supplied

    def _register_module(self, module: Any, module_name: Any = None, force: bool = False) -> None:
        """A user's entry hides a built-in one, so that a name which a release adds breaks nobody's code."""
        names = module.__name__ if module_name is None else module_name
        for name in [names] if isinstance(names, str) else names:
            taken = self.module_dict.get(name)
            if taken is None or _is_built_in(taken) == _is_built_in(module):
                super()._register_module(module, name, force)
            elif _is_built_in(taken):
                super()._register_module(module, name, force=True)

    def everything(self) -> dict[str, Callable[..., Any]]:
        for family in pkgutil.iter_modules(importlib.import_module(FAMILIES).__path__):
            importlib.import_module(f"{FAMILIES}.{family.name}")
        return self.module_dict

    def find(self, name: str) -> Callable[..., Any]:
        # Not `Registry.get`, which would import any dotted name that it does not know.
        if self.built_in:
            importlib.import_module(self.built_in)
        if name in self.module_dict:
            return self.module_dict[name]
        spelt = [known for known in self.everything() if known.lower() == name.lower()]
        if name not in spelt and len(spelt) != 1:
            raise UserError(
                f"no {self.name} is called {name!r}. {suggest(name, self.module_dict)} "
                "For one of your own, name its module in custom_imports."
            )
        return self.module_dict[name if name in spelt else spelt[0]]


def _is_built_in(entry: Any) -> bool:
    return str(getattr(entry, "__module__", "")).startswith("ds_train.")


TASKS = LazyRegistry("task")
MODELS = LazyRegistry("model")
DATASETS = LazyRegistry("data set", built_in="ds_train.data.clips", supplied=("training",))
OPTIMIZERS = LazyRegistry("optimizer", built_in="ds_train.optim.optimizers", supplied=("params", "on_gpu"))
SCHEDULES = LazyRegistry("schedule", built_in="ds_train.optim.schedules", supplied=("timeline",))
FORMATS = LazyRegistry("format")
