"""What only GPUs can show. Most jobs have a rank on each GPU that there is."""

import json
import warnings

import pytest
import torch

from tests.support.jobs import GPUS, Job, lines, run_main, tensors, train, write_config
from tests.support.plain import assert_same_state, train_plainly, update_of
from tests.support.toys import gan, regression

pytestmark = pytest.mark.gpu


def observe(arguments):
    """Train, and print what the steps did on the device."""
    from ds_train.training.step import Trainer

    update, seen = Trainer.update, {"waits": []}

    def observed(self, net, step, batches):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            result = update(self, net, step, batches)
            torch.cuda.set_sync_debug_mode("default")
        # Earlier steps audit the weights, and start NCCL.
        seen["waits"] = [
            f"{warning.filename}:{warning.lineno}"
            for warning in caught
            if "synchroniz" in str(warning.message)
        ]
        seen["fused"] = self.networks[net].optimizer.defaults["fused"]
        seen["expandable"] = all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        return result

    Trainer.update = observed
    status = run_main(arguments)
    print(json.dumps(seen))
    return status


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_defaults_are_the_fast_ones(run, stage):
    config = gan(optim=dict(type="AdamW", lr=1e-4), engine=dict(zero_stage=stage), logging=dict(every=100))
    config["train"] = dict(length=100, stop_at=8)
    config["data"] |= dict(num_workers=1, batch_size=2 * GPUS)
    result = Job(observe, [str(write_config(config, run)), "--work-dir", str(run)], ranks=GPUS).finish().ok()
    seen = json.loads([line for line in result.out.splitlines() if line.startswith("{")][-1])
    assert seen["fused"] and seen["expandable"]
    assert [place for place in seen["waits"] if "/deepspeed/" not in place] == []


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_determinism_switch_gives_the_same_bits_through_a_stop(tmp_path, precision):
    config = gan(optim=dict(type="AdamW", lr=1e-3), train=dict(length=6))
    config["task"]["model"]["base_channels"] = 16
    config["data"] |= dict(train=dict(type="Noise", side=64, frames=9), val=dict(type="Noise", size=2))
    config["data"]["batch_size"] = 2 * GPUS
    options = (
        "engine.deterministic=True",
        f"engine.precision={precision}",
        "engine.deepspeed.fp16.initial_scale_power=0",
    )
    train(config, tmp_path / "whole", *options, ranks=GPUS).ok()
    train(config, tmp_path / "parts", *options, "train.stop_at=3", ranks=GPUS).ok()
    train(config, tmp_path / "parts", *options, ranks=GPUS).ok()
    assert lines(tmp_path / "whole")[-1]["train/generator/skipped"] < 3
    torch.testing.assert_close(tensors(tmp_path / "parts"), tensors(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.parametrize("tf32", [False, True])
def test_the_tf32_switch(run, tf32):
    config = regression(train=dict(length=2))
    config["task"]["model"]["width"] = 256
    config["data"] |= dict(batch_size=64, micro_batch_size=64)
    train(config, run, f"engine.tf32={tf32}", "engine.deepspeed=None").ok()
    with pytest.raises(AssertionError) if tf32 else warnings.catch_warnings():
        assert_same_state(tensors(run), train_plainly(config).state)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("make_config", [regression, gan])
def test_all_gpus_match_a_plain_loop_through_a_resume_on_one(run, make_config, stage):
    config = make_config()
    config["data"]["batch_size"] = 2 * GPUS * config["data"].get("micro_batch_size", 1)
    train(config, run, f"engine.zero_stage={stage}", "train.stop_at=3", ranks=GPUS).ok()
    train(config, run, f"engine.zero_stage={3 - stage}").ok()
    assert_same_state(tensors(run), train_plainly(config).state, tolerance=1e-5)


@pytest.mark.skipif(GPUS < 2, reason="with one rank nothing is sent")
@pytest.mark.parametrize("preset", ["zero3_plus_plus", "zero3_plus_plus_fp16"])
def test_zero_plus_plus_trains_about_as_a_plain_loop(run, preset):
    config = regression(engine=dict(deepspeed=preset))
    config["task"]["model"] |= dict(width=512, dropout=0)
    config["data"]["batch_size"] = 4 * GPUS
    train(config, run, "engine.deepspeed.fp16.initial_scale_power=4", ranks=GPUS).ok()
    plain = train_plainly(config | dict(engine=dict(precision="fp32")))
    ours, exact = (update_of(state, plain.initial) for state in (tensors(run), plain.state))
    assert (ours - exact).norm() < 0.2 * exact.norm()
