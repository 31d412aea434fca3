"""A user's own DeepSpeed JSON, and how it relates to the config.

Where the JSON states something that the config has a key for, it is a claim: the config adopts it if it is
silent, and must agree otherwise. "auto" claims nothing. deepspeed_settings.py deals with the other keys.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hjson

from ds_train.config.component import to_json
from ds_train.config.files import BUILT_IN, read_text
from ds_train.config.overrides import Typed, as_mapping, untyped
from ds_train.config.schema import Config
from ds_train.errors import UserError, suggest
from ds_train.storage.json_text import parse_json

PRESETS = BUILT_IN / "deepspeed"

_SAME_MEANING = {
    "zero_optimization.stage": "engine.zero_stage",
    "train_batch_size": "data.batch_size",
    "train_micro_batch_size_per_gpu": "data.micro_batch_size",
    "deterministic_mode": "engine.deterministic",
    "optimizer.params.lr": "optim.lr",
    "optimizer.params.betas": "optim.betas",
    "optimizer.params.eps": "optim.eps",
    "optimizer.params.weight_decay": "optim.weight_decay",
    "optimizer.params.momentum": "optim.momentum",
    "optimizer.params.nesterov": "optim.nesterov",
}
_PRECISION_SWITCHES = {"fp16": "fp16", "bf16": "bf16-true", "torch_autocast": "bf16"}
_OFFLOADS = {"offload_optimizer": "optimizer", "offload_param": "parameters"}
_DTYPES = {"float32": "fp32", "float": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Claim:
    source: str
    """The JSON's own words."""
    key: str
    value: Any
    denied: bool = False
    """If set, the config may say anything but `value`."""


def inline(values: dict[str, Any], beside: Path) -> None:
    """Replace a file or preset name in `engine.deepspeed` by its content."""
    if not isinstance(engine := as_mapping(values.get("engine")), dict):
        return
    values["engine"] = engine
    source = as_mapping(engine.get("deepspeed"))
    if isinstance(source, Typed):
        source = None if source.is_none() else source.text()
    engine["deepspeed"] = _read(str(source), beside) if isinstance(source, str | Path) else source


def _read(name: str, beside: Path) -> Any:
    paths = [Path(name).expanduser(), beside / name, PRESETS / name, PRESETS / f"{name}.json"]
    if (path := next((path for path in paths if path.is_file()), None)) is None:
        presets = [preset.stem for preset in PRESETS.glob("*.json")]
        raise UserError(f"engine.deepspeed={name!r}: no such file or preset. {suggest(name, presets)}")
    try:
        return parse_json(read_text(path), hjson.loads)  # DeepSpeed's own dialect.
    except ValueError as error:
        raise UserError(f"engine.deepspeed: {name} is not valid JSON: {error}.") from None


def stated(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings without their "auto" values, and with one spelling of `bf16`, numbers and words."""
    if settings.get("bf16") is not None and settings.get("bfloat16") not in (None, settings["bf16"]):
        raise UserError("engine.deepspeed: bf16 and bfloat16 are two names of one section. Keep one.")
    return {
        "bf16" if name == "bfloat16" else name: tidied
        for name, value in settings.items()
        if value is not None and (tidied := _tidy(value)) != "auto"
    }


def _tidy(value: Any) -> Any:
    if isinstance(value, str):
        word = Typed(value.strip().lower())
        return "none" if word.is_none() else word.guess()  # "none" is a device.
    return stated(value) if isinstance(value, dict) else value


def lookup(tree: Any, key: str) -> Any:
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def apply_to_config(values: dict[str, Any]) -> list[Claim]:
    """Fill the keys that the config leaves open from the JSON, and return all its claims."""
    settings = untyped(lookup(values, "engine.deepspeed"))
    claims = list(_claims(stated(settings))) if isinstance(settings, dict) else []
    for claim in claims:
        section, name = claim.key.split(".")
        values[section] = as_mapping(values.get(section, {}))
        if isinstance(values[section], dict) and not claim.denied:
            values[section].setdefault(name, claim.value)
    return claims


def _claims(settings: dict[str, Any]) -> Iterator[Claim]:
    for source, key in _SAME_MEANING.items():
        if (value := lookup(settings, source)) is not None:
            yield Claim(f"{source}={value!r}", key, value)
    if (norm := settings.get("gradient_clipping")) is not None:
        yield Claim(f"gradient_clipping={norm!r}", "optim.clip_grad_norm", norm or None)
    if (dtype := settings.get("communication_data_type")) is not None:
        spelt = str(dtype).lower()
        yield Claim(f"communication_data_type={dtype!r}", "engine.comm_dtype", _DTYPES.get(spelt, spelt))
    for section, precision in _PRECISION_SWITCHES.items():
        if (enabled := lookup(settings, f"{section}.enabled")) is not None:
            yield Claim(f"{section}.enabled={enabled}", "engine.precision", precision, denied=not enabled)
    yield from _offload_claims(settings)
    yield from _optimizer_claims(settings)


def _offload_claims(settings: dict[str, Any]) -> Iterator[Claim]:
    devices = {name: lookup(settings, f"zero_optimization.{name}.device") for name in _OFFLOADS}
    source = " and ".join(f"{name}.device={device!r}" for name, device in devices.items() if device)
    if offloaded := [_OFFLOADS[name] for name, device in devices.items() if device == "cpu"]:
        yield Claim(source, "engine.offload", offloaded[0] if len(offloaded) == 1 else "all")
    for name, device in devices.items():
        if device == "none":
            yield from (Claim(source, "engine.offload", no, denied=True) for no in (_OFFLOADS[name], "all"))


def _optimizer_claims(settings: dict[str, Any]) -> Iterator[Claim]:
    """We always build the optimizer and the schedule ourselves, so these sections only describe them."""
    if (name := lookup(settings, "optimizer.type")) is not None:
        # DeepSpeed's "Adam" decouples the decay unless it is told not to.
        coupled = lookup(settings, "optimizer.params.adam_w_mode") is False
        ours = {"adamw": "AdamW", "adam": "Adam" if coupled else "AdamW", "sgd": "SGD"}.get(str(name).lower())
        if ours is None:
            raise UserError(
                f"engine.deepspeed: DeepSpeed's {name} optimizer cannot be used. Remove the optimizer "
                "section, and choose one with optim.type."
            )
        yield Claim(f"optimizer.type={name!r} (which is {ours})", "optim.type", ours)
    known = {key.rpartition(".")[2] for key in _SAME_MEANING if key.startswith("optimizer.")}
    for name in lookup(settings, "optimizer.params") or {}:
        if name not in known | {"adam_w_mode", "torch_adam"}:
            raise UserError(f"engine.deepspeed.optimizer.params.{name}: unknown key. {suggest(name, known)}")
    if numbers := lookup(settings, "scheduler.params"):
        raise UserError(
            f"engine.deepspeed: scheduler.params sets {', '.join(numbers)}, but the rate follows "
            'optim.schedule. State the schedule there, and remove this section or make its values "auto".'
        )


def check_agreement(claims: list[Claim], config: Config, accumulation: int | None) -> None:
    resolved, problems = to_json(config), []
    for claim in claims:
        value = lookup(resolved, claim.key)
        if (value == to_json(claim.value)) == claim.denied:
            means = "" if claim.denied else f" Set {claim.key}={claim.value!r} to follow the JSON."
            problems.append(f"{claim.source} contradicts {claim.key}={value!r}.{means}")
    steps = stated(config.engine.deepspeed or {}).get("gradient_accumulation_steps", accumulation)
    if accumulation and steps != accumulation:
        problems.append(
            f"gradient_accumulation_steps={steps!r} contradicts data.batch_size={config.data.batch_size}, "
            f"which takes {accumulation} on this number of ranks."
        )
    if problems:
        lines = [f"engine.deepspeed: {problem}" for problem in problems]
        raise UserError("\n".join([*lines, 'A value of "auto" in the JSON follows the config.']))
