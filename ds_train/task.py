"""All that the loop knows about a model family."""

import statistics
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from torch import Tensor, nn

Batch: TypeAlias = Any
"""Collated samples, with every tensor on the training device."""

Record: TypeAlias = dict[str, Any]
"""What evaluation keeps of one sample: numbers, text, tensors, and lists and dicts of them."""

Metrics: TypeAlias = dict[str, float]

UNCOUNTED = "ds_train::uncounted"
"""The name of a profiler range whose arithmetic is left out of `perf/tflops`."""


@dataclass
class Loss:
    """The scalar to minimise, as a mean over the micro-batch, and scalars to log beside it."""

    value: Tensor
    terms: dict[str, Tensor] = field(default_factory=dict)
    weight: float | Tensor = 1.0
    """What `value` is the mean over, such as a count of tokens. A step is the mean with these weights."""


@dataclass
class Conclusion:
    """What a pass over held-out data comes to: its metrics, and JSON documents by their file names."""

    metrics: Metrics
    documents: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Pretrained:
    """Weights that a helper has, or that a part of a network starts from."""

    key: str
    """Where the config names them."""
    path: str
    module: nn.Module
    translate: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
    """Gives the file's tensors the module's names, or raises `UserError` if any that it needs is absent."""


@dataclass(frozen=True)
class ForeignFile:
    """A file of weights that another program wrote."""

    name: str
    content: Mapping[str, Any]
    beside: Callable[[str], Mapping[str, Any]]
    """Reads a JSON or PyTorch file of the same folder. One that is absent is empty."""


@dataclass
class Original:
    """Another project's checkpoint, under our tensor names."""

    nets: dict[str, dict[str, Tensor]]
    """State dicts, the main network's first."""
    ema: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """Averaged weights. Whatever they lack is taken from `nets`."""
    task: dict[str, Any] | None = None
    """The `task` section of a config, if the files tell the architecture."""
    assumed: str | None = None
    """What in `task` is a guess. The user is told, and a config of theirs replaces it."""
    clips: dict[str, Any] = field(default_factory=dict)
    """What is known of the training clips, as `VideoFolder`'s arguments."""
    is_base: bool = False
    """Whether it is the model that the family's other files are fine-tuned from, and are laid over."""


@dataclass(frozen=True)
class ForeignExport:
    """An export in the layout of the library that the network comes from."""

    config: dict[str, Any]
    weights_stem: str


class Task(ABC):
    """Named networks, and the losses that train them, in plain PyTorch.

    The loop moves the networks to the device, sets their mode and precision, seeds torch before each
    micro-batch, and alone does backward, accumulation, clipping, stepping and all communication.

    Attributes mark a module for the loop. `checkpointable = True` makes it a unit of activation
    checkpointing and compilation, and `always_checkpointed = True` beside it asks for the first whatever
    the config says. `data_dependent = True` says that its input decides which of its children run, so
    that ZeRO-3 gathers it whole.
    """

    nets: Mapping[str, nn.Module]
    """The trained networks, the main one first. Each has its own optimizer, schedule and EMA."""

    helpers: Mapping[str, nn.Module] = {}
    """Networks that are never trained or saved, such as a perceptual loss."""

    unused_in_predict: tuple[str, ...] = ()
    """Optional arguments of the constructor that `predict` leaves at None, to spare building them."""

    metrics: Mapping[str, Literal["min", "max"]] = {}
    """The metrics that can choose the best checkpoint, and which end of each is better."""

    options_from_data: tuple[str, ...] = ()
    """Arguments of `predict` that default to those of `data.train`, or to what `survey_data` found."""

    def active_net(self, step: int) -> str:
        """The network that this step updates, counting from 0. It must depend on `step` alone."""
        return next(iter(self.nets))

    @abstractmethod
    def loss(self, net: str, batch: Batch, step: int) -> Loss:
        """The loss of one micro-batch. The other networks are frozen meanwhile."""

    def evaluate(self, batch: Batch) -> list[Record]:
        """One record per sample. Only a task with held-out data needs it."""
        raise NotImplementedError

    def summarize(self, records: list[Record]) -> Metrics:
        """Metrics from all records, in the data set's order, with tensors as numbers and lists."""
        values = defaultdict(list)
        for record in records:
            for name, value in record.items():
                if isinstance(value, int | float):
                    values[name].append(value)
        return {name: statistics.fmean(column) for name, column in values.items()}

    def conclude_evaluation(self, records: list[Record], *, score: bool) -> Conclusion:
        """For a task that writes results beside its metrics. `score` is the config's `evaluation.score`."""
        return Conclusion(self.summarize(records) if score else {})

    def preview(self, batch: Batch) -> dict[str, Tensor]:
        """Named uint8 pictures (H, W, 3) and videos (T, H, W, 3) for a batch of one held-out sample."""
        return {}

    def check(self, batch: Batch, *, training: bool) -> None:  # noqa: B027 (optional)
        """Raise `UserError` if the task cannot take such a batch. It runs on the CPU, before training."""

    def survey_data(
        self, datasets: Mapping[str, Any], *, score: bool, known: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Check what one batch cannot show. Returns options for `predict`, which checkpoints keep as JSON.

        When a stored model is evaluated, `known` has those that were kept, and there is no training set.
        """
        return {}

    def pretrained_parts(self) -> Sequence[Pretrained]:
        """Parts of networks are loaded when these start, before `init_from`. Those of helpers always are."""
        return []

    def finish_initial_weights(self, loaded: Set[Tensor]) -> None:  # noqa: B027 (optional)
        """A new run calls it last. `loaded` has the parameters and buffers that files have filled."""

    def predict(self, source: Path, destination: Path) -> None:
        """What `ds-train predict` runs. Further keyword arguments become its `--options`."""
        raise NotImplementedError

    @staticmethod
    def read_original(file: ForeignFile) -> Original | None:
        """Translate a file of the family's original project, if it is one."""
        return None

    @staticmethod
    def foreign_export(section: Mapping[str, Any], net: str) -> ForeignExport | None:
        """How to export this network, given the config's `task`. None is our own layout."""
        return None
