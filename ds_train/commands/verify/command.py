"""Runs the plain loop and each stage, compares them, and says what went wrong."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ds_train.commands.verify import cpu_ranks
from ds_train.commands.verify.plain_loop import FINDINGS, FIRST, LAST, train_plainly
from ds_train.config.component import to_json
from ds_train.config.load import load_config
from ds_train.config.schema import Config
from ds_train.distributed.ranks import Ranks
from ds_train.engine.hardware import prepare_process
from ds_train.errors import RunError, UserError, first_few
from ds_train.weights.sources import open_model

TOLERANCE = 1e-2
MICRO_BATCHES = 4
# Small weights stay gathered by default, and a faulty task would pass by luck.
STRICT_ZERO = {
    "stage3_param_persistence_threshold": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_max_live_parameters": 0,
}


def verify(name: str, options: Sequence[str], steps: int) -> None:
    if steps < 2:
        raise UserError("--steps must be 2 or more, so that there is a place to resume.")
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)  # Threads do not survive a fork.
    with tempfile.TemporaryDirectory(prefix="ds-train-verify-") as temporary:
        folder, path = Path(temporary), Path(temporary, "verified.json")
        path.write_text(
            json.dumps(_shortened(load_config(name, options, ranks=None), steps)), encoding="utf-8"
        )
        prepare_process(config := load_config(str(path)), Ranks())
        import torch._inductor.compile_fx as _  # noqa: F401 (each engine would import it, for seconds)

        print(
            f"{steps} steps of {MICRO_BATCHES} micro-batches, in fp32 with SGD. First a plain loop.",
            flush=True,
        )
        status, said = cpu_ranks.run(partial(train_plainly, config, folder), 1, folder / "errors")
        if status:
            raise (UserError if status == UserError.exit_status else RunError)(
                f"{name}: the plain loop fails.\n{said}"
            )
        findings = json.loads((folder / FINDINGS).read_bytes())
        failures: dict[int, str] = {}
        for stage in range(4):
            outcome, failure = _try_stage(stage, steps, path, findings)
            print(f"ZeRO-{stage} on two ranks, resumed after step {steps // 2}: {outcome}", flush=True)
            failures |= {} if failure is None else {stage: failure}
    if findings["unrepeatable"]:
        print(f"One micro-batch, repeated in the plain loop: DIFFERENT {findings['unrepeatable']}")
    if failures or findings["unrepeatable"]:
        causes = list(_causes(findings, failures)) or ["None of the usual causes was seen."]
        said = next(filter(None, failures.values()), "")
        raise RunError(
            "\n".join([f"{name} is not safe to shard.", *(f"- {each}" for each in causes), said]).strip()
        )
    seen = {
        "Read outside its module": "outside",
        "Changing, and not saved": "state",
        "Not seeded": "generators",
    }
    for what in (what for what in seen if findings[seen[what]]):
        print(f"{what}, which made no difference in these steps: {first_few(findings[seen[what]])}.")
    idle = first_few([net for net in findings["nets"] if net not in findings["active"]])
    print(f"{name} is safe to shard{f', as far as it ran: no step updated {idle}' if idle else ''}.")


def _shortened(config: Config, steps: int) -> dict[str, Any]:
    """SGD, since Adam hides a wrongly scaled gradient. Clipping gives every task steps of one length."""
    values = to_json(config)

    def frozen(optim: dict[str, Any]) -> dict[str, Any]:
        rules = [rule for rule in optim["groups"] if rule["frozen"] is not None]
        return {"groups": [{"match": rule["match"], "frozen": rule["frozen"]} for rule in rules]}

    optim = {"type": "SGD", "lr": 0.01, "momentum": 0.9, "clip_grad_norm": 1.0, **frozen(values["optim"])}
    engine = {"precision": "fp32", "activation_checkpointing": config.engine.activation_checkpointing}
    kept = {key: values[key] for key in ("task", "init_from", "seed", "custom_imports")}
    return kept | {
        "data": values["data"]
        | {"batch_size": MICRO_BATCHES * config.data.micro_batch_size, "num_workers": 0, "test": None},
        "optim": optim | {"nets": {net: frozen(own) for net, own in values["optim"]["nets"].items()}},
        "engine": engine | {"deepspeed": {"zero_optimization": STRICT_ZERO}},
        "train": {"length": steps},
        "evaluation": {
            "start": steps,
            "max_samples": 3,
            "micro_batch_size": 1,
            "previews": 1,
            "score": False,
        },
        "logging": {"count_flops": False},
        "checkpoint": {"keep": 1},
    }


def _try_stage(stage: int, steps: int, config: Path, findings: dict[str, Any]) -> tuple[str, str | None]:
    """What to print, and if it failed, the end of what it said."""
    run = config.with_name("run")
    shutil.rmtree(run, ignore_errors=True)
    options = [
        f"work_dir={run}",
        f"engine.zero_stage={stage}",
        f"train.hang_timeout={30 + 10 * findings['seconds']}",
    ]
    for stop in (steps // 2, steps):
        work = partial(cpu_ranks.train_as_rank, config, [*options, f"train.stop_at={stop}"])
        status, said = cpu_ranks.run(work, 2, config.with_name("errors"))
        if status:
            ending = "\n".join(f"  {line}" for line in said.splitlines()[-12:])
            return "HANGS" if "train.hang_timeout" in said else "FAILS", f"ZeRO-{stage} ended with:\n{ending}"
    shares, worst = _differences(run, set(findings["buffers"]))
    figures = " and ".join(f"{kind} differ by {share:.1e}" for kind, share in shares.items())
    if all(share <= TOLERANCE for share in shares.values()):
        return f"the same, with {figures.replace(' differ by', ' within')}", None
    return f"DIFFERENT: {figures}, most in {worst}", ""


def _differences(run: Path, buffers: set[str]) -> tuple[dict[str, float], str]:
    """As a share of how far the plain loop moved them: the weights of the worst network, and its buffers."""
    stored, squares, gaps = open_model(run), dict[tuple[str, str], torch.Tensor](), {}
    with safe_open(run.with_name(FIRST), "pt") as first, safe_open(run.with_name(LAST), "pt") as last:
        for key in last.keys():  # noqa: SIM118 (it is no dict)
            net, _, name = key.partition("/")
            plain = _real(last.get_tensor(key))
            others = stored.nets[net][name].read(), first.get_tensor(key)
            sums = torch.stack([(_real(each) - plain).square().sum() for each in others])
            group = net, "buffers" if key in buffers else "updates"
            squares[group], gaps[key] = squares.get(group, 0) + sums, sums[0].item()
    shares: dict[str, float] = {}
    for (_, kind), (gap, moved) in squares.items():
        if gap or moved:
            shares[kind] = max(shares.get(kind, 0), math.sqrt(gap / moved))
    if "updates" not in shares:
        raise UserError("No weight moved in these steps, so there is nothing to compare. Is the loss finite?")
    return shares, max(gaps, key=gaps.__getitem__)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().nan_to_num()


def _causes(findings: dict[str, Any], failures: dict[int, str]) -> Iterator[str]:
    """What was seen counts only where it explains a failure: much of it is harmless."""
    everywhere, unrepeatable = 0 in failures or findings["unrepeatable"], findings["unrepeatable"]
    if 3 in failures and (failures[3] or not everywhere):
        if findings["branches"]:
            yield (
                f"A branch that only some ranks take: {first_few(findings['branches'])} ran for only some "
                "micro-batches. Run them always, or set `data_dependent = True` on the module that chooses."
            )
        if findings["outside"]:
            yield (
                f"A weight read outside its module: {first_few(findings['outside'])}. ZeRO-3 has it only "
                "while its own module is being called, so move that code into the module's forward. "
                "Do not write to a weight at all."
            )
    state = findings["state"] if everywhere else []
    if (everywhere and findings["generators"]) or findings["entropy"]:
        seen = first_few(findings["generators"]) or f"the same seed gave another {unrepeatable}"
        yield (
            f"Randomness not drawn from torch: {seen}. Only the global generators of torch, NumPy and "
            "Python are seeded for each sample and micro-batch."
        )
    if state or (unrepeatable and not findings["entropy"] and not findings["generators"]):
        yield (
            f"State that is not saved: {first_few(state) or 'something'} changed in training. Keep it in a "
            "buffer of a network, with register_buffer, or compute it from `step`."
        )
