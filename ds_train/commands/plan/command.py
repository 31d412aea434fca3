"""What `ds-train plan` prints."""

import dataclasses
import json
import logging
import os
import re
from collections.abc import Sequence

from ds_train.commands.plan.estimate import GIB, Estimate, Row, estimate, room
from ds_train.config.load import errors_prefixed_with, load_config
from ds_train.config.schema import Config
from ds_train.errors import UserError
from ds_train.monitor.devices import CARDS, find_card

log = logging.getLogger(__name__)

SETTINGS = ("zero_stage", "activation_checkpointing", "offload")
PARTS = ("weights", "gradients", "optimizer", "ema", "activations", "temporary", "total", "host")


def plan(name: str, options: Sequence[str], ranks: int, card: str | None, *, as_json: bool) -> None:
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    gib = None if card is None else _memory_of(card)
    config = load_config(name, options, ranks)
    with errors_prefixed_with(name):
        found = estimate(config, ranks)
    if found.unknown:
        log.warning(
            "The figures leave out the activations, which are often the larger part. %s", found.unknown
        )
    cheapest = next((row for row in found.rows if gib and not found.unknown and row.fits(gib)), None)
    if as_json:
        content = {
            "settings": [dataclasses.asdict(row) for row in found.rows],
            "checkpoint": found.checkpoint,
        }
        print(json.dumps(content | {"cheapest": cheapest and dataclasses.asdict(cheapest)}, indent=2))
    else:
        print(_table(config, found, ranks, gib))
        built = 4 * sum(sum(net.sizes) for net in found.nets)
        print(f"At the start, each rank builds {size(built)} of weights in the node's own memory.")
        print(f"A checkpoint takes {size(found.checkpoint)}{_on_disk(config, found.checkpoint)}.")
        if cheapest and gib:
            fits = any(_is_own(row, config) and row.fits(gib) for row in found.rows)
            print(f"The config's own setting {'fits' if fits else 'does not fit'}.")
        print(_advice(found, cheapest, gib))


def _memory_of(card: str) -> float:
    """A size that is given wins over that of the name's usual card."""
    sized = re.fullmatch(r"(?:.*[ _-])?(\d{1,3}(?:[.,]\d+)?) ?(?:gi?b?)?", card.strip().lower())
    if sized and (gib := float(sized[1].replace(",", "."))):
        return gib
    if known := find_card(re.sub("(?i)rtx", " ", card)):
        return known.gib
    raise UserError(f"--card={card!r}: give its memory in GiB, or one of {', '.join(CARDS)}.")


def _is_own(row: Row, config: Config) -> bool:
    return all(getattr(row, key) == getattr(config.engine, key) for key in SETTINGS)


def size(count: float) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:,.1f} MiB"


def kept_at_once(config: Config) -> int | None:
    """A new checkpoint is whole before an old one goes."""
    return config.checkpoint.keep and config.checkpoint.keep + 1 + 2 * bool(config.evaluation.best)


def _on_disk(config: Config, each: int) -> str:
    return f", and the run folder up to {size(count * each)}" if (count := kept_at_once(config)) else ""


def _table(config: Config, found: Estimate, ranks: int, gib: float | None) -> str:
    unit, scale = ("GiB", GIB) if max(row.total for row in found.rows) >= GIB else ("MiB", 2**20)
    cells = [["", "ZeRO", "recompute", "offload", *PARTS, *(["fits"] if gib else [])]]
    for row in found.rows:
        setting = [
            "*" * _is_own(row, config),
            str(row.zero_stage),
            "yes" if row.activation_checkpointing else "no",
            row.offload or "no",
        ]
        parts = ["?" if (count := getattr(row, part)) is None else f"{count / scale:.1f}" for part in PARTS]
        fits = [] if gib is None else ["no" if not row.fits(gib) else "?" if found.unknown else "yes"]
        cells.append([*setting, *parts, *fits])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.rjust, line, widths)) for line in cells]
    nets = "; ".join(f"{net.name}: {net.trained:,} trained, {net.frozen:,} frozen" for net in found.nets)
    layout = f"{unit} per GPU of {ranks}, in {config.engine.precision}"
    layout += f", with micro_batch_size={config.data.micro_batch_size}"
    return "\n".join([f"Parameters of {nets}.", f"{layout}. * is the config's setting.", "", *lines, ""])


def _advice(found: Estimate, cheapest: Row | None, gib: float | None) -> str:
    if gib is None:
        return "Name a card, as in --card H100 or --card 24, for the cheapest setting that fits it."
    card = f"{gib:g} GiB, of which {size(max(0, room(gib)))} is usable"
    if cheapest:
        options = " ".join(f"engine.{key}={getattr(cheapest, key)}" for key in SETTINGS)
        return f"The cheapest that fits {card}:\n  --cfg-options {options}"
    least = min(found.rows, key=lambda row: row.total)
    if least.fits(gib):
        return "Whether it fits depends on the activations."
    if least.unsharded > room(gib):
        return f"Nothing fits {card}. The weights reach each GPU whole, and take {size(least.unsharded)}."
    return f"Nothing fits {card}. The least is {size(least.total)}: make the micro-batch smaller."
