"""One model from several sources, such as a fine-tune that leaves out its frozen base."""

import dataclasses
import logging
from collections.abc import Sequence, Set
from typing import Any

from ds_train.errors import UserError, first_few
from ds_train.weights.stored import UNNAMED, StoredModel, Weights

log = logging.getLogger(__name__)


def overlay_sources(sources: Sequence[StoredModel], net: str | None, *, ema: bool) -> StoredModel:
    """A later source wins, for each tensor of the chosen network and for each key of the config."""
    if len(sources) == 1:
        return sources[0]
    if len(tasks := {each.config["task"]["type"] for each in sources if "task" in each.config}) > 1:
        raise UserError(
            f"The sources are of different tasks: {', '.join(sorted(tasks))}. Convert each alone."
        )
    weights: Weights = {}
    config: dict[str, Any] = {}
    predict_options: dict[str, Any] = {}
    name = UNNAMED
    layers = [(source, source.weights(source.choose(net), ema=ema)) for source in sources]
    check_order([(source, layer.keys()) for source, layer in layers])
    for source, layer in layers:
        replaced = len(layer.keys() & weights.keys())
        log.info("%s gives %d tensors, of which %d replace earlier ones.", source.path, len(layer), replaced)
        weights, config, predict_options = (
            weights | layer,
            _merged(config, source.config),
            predict_options | source.predict_options,
        )
        name = source.choose(net) or name
    last = sources[-1]
    averaged = {name: weights} if ema and last.choose(net) in last.ema else {}
    return dataclasses.replace(
        last,
        nets={name: weights},
        ema=averaged,
        config=config,
        predict_options=predict_options,
        is_ours=False,
    )


def check_order(layers: Sequence[tuple[StoredModel, Set[str]]]) -> None:
    """Refuse sources whose order would lose a fine-tune. Each comes with the tensor names that it fills."""
    for place, (source, names) in enumerate(layers):
        hiding = [(later, filled) for later, filled in layers[place + 1 :] if names & filled]
        if base := next((later for later, _ in hiding if later.is_base), None):
            raise UserError(
                f"{base.path} is a base model, and would replace the weights of {source.path}. "
                "A later source wins, so put the base model first."
            )
        if hiding and not source.is_base and names <= set().union(*(filled for _, filled in hiding)):
            raise UserError(
                f"{source.path} would have no effect: all its tensors are replaced by those of "
                f"{first_few([str(later.path) for later, _ in hiding])}. A later source wins, so put the base "
                "model first, or leave one out."
            )


def _merged(base: Any, over: Any) -> Any:
    """Parts of different types share no keys."""
    if isinstance(base, dict) and isinstance(over, dict) and base.get("type") == over.get("type"):
        return base | {name: _merged(base.get(name), value) for name, value in over.items()}
    return over
