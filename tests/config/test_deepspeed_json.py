"""Test how a DeepSpeed JSON file or preset is merged with the config, and what is refused."""

import json

import pytest

from ds_train.config.deepspeed_json import PRESETS
from ds_train.config.deepspeed_settings import check_settings, derive_settings
from ds_train.config.load import load_config
from ds_train.errors import UserError
from tests.support.jobs import tensors, train
from tests.support.plain import assert_same_state, train_plainly
from tests.support.toys import regression

HUGGING_FACE = {
    "fp16": {
        "enabled": "auto",
        "loss_scale": 0,
        "loss_scale_window": 1000,
        "hysteresis": 2,
        "min_loss_scale": 1,
    },
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none"},
        "overlap_comm": True,
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "steps_per_print": 2,
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


@pytest.fixture
def load(tmp_path):
    def load(settings, *options, cuda=False):
        (tmp_path / "ds.json").write_text(json.dumps(settings))
        config = load_config(
            "video_vae/wfvae_s", [f"engine.deepspeed={tmp_path / 'ds.json'}", *options], ranks=2
        )
        check_settings(config.engine, cuda=cuda)
        return config

    return load


def test_a_hugging_face_file_trains_as_the_config_says(run, tmp_path):
    (tmp_path / "hf.json").write_text(
        json.dumps(HUGGING_FACE, indent=2), encoding="utf-8-sig", newline="\r\n"
    )
    config = regression(optim=dict(type="AdamW", lr=1e-3, eps=1e-5))
    result = train(config, run, "engine.deepspeed=hf.json", ranks=2).ok()
    assert "ZeRO-3" in result.out and "scheduler has no effect" in result.out
    assert json.loads((run / "config.json").read_text())["engine"]["offload"] == "optimizer"
    assert_same_state(tensors(run), train_plainly(config).state)


def test_numbers_in_quotes_and_words_in_capitals(load):
    engine = load({"zero_optimization": {"stage": "3", "offload_optimizer": {"device": " CPU"}}}).engine
    assert (engine.zero_stage, engine.offload) == (3, "optimizer")


def test_the_json_fills_what_the_config_leaves_open(load):
    config = load(
        {"bfloat16": {"enabled": True}, "gradient_clipping": 2.0, "communication_data_type": "fp32"}
    )
    assert (config.engine.precision, config.optim.clip_grad_norm, config.engine.comm_dtype) == (
        "bf16-true",
        2,
        "fp32",
    )


@pytest.mark.parametrize(
    ("settings", "option"),
    [
        ({"zero_optimization": {"stage": 3}}, "engine.zero_stage=2"),
        ({"bf16": {"enabled": True}}, "engine.precision=bf16"),
        ({"fp16": {"enabled": False}}, "engine.precision=fp16"),
        ({"gradient_clipping": 1.0}, "optim.clip_grad_norm=None"),
        ({"train_batch_size": 16}, "data.batch_size=8"),
        ({"gradient_accumulation_steps": 8}, "data.batch_size=8"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 1e-3}}}, "optim.lr=1e-5"),
        ({"optimizer": {"type": "SGD"}}, "optim.type=AdamW"),
        ({"zero_optimization": {"offload_optimizer": {"device": "none"}}}, "engine.offload=optimizer"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}, "engine.offload=None"),
        ({"communication_data_type": "fp16"}, "engine.comm_dtype=bf16"),
    ],
)
def test_a_contradiction_is_an_error(load, settings, option):
    with pytest.raises(UserError, match=f"contradicts {option.partition('=')[0]}="):
        load(settings, option)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gradient_cliping": 5}, "Did you mean 'gradient_clipping'"),
        ({"gradient_cliping": "auto"}, "Did you mean 'gradient_clipping'"),
        ({"zero_optimization": {"overlap_com": True}}, "Did you mean 'overlap_comm'"),
        ({"zero_optimization": {"offload_optimizer": {"devise": "cpu"}}}, "Did you mean 'device'"),
        ({"zero_optimization": {"reduce_bucket_size": "big"}}, "reduce_bucket_size"),
        ({"timers": {"thruput": {}}}, "Did you mean 'throughput'"),
        ({"data_types": {"grad_acum_dtype": "fp32"}}, "Did you mean 'grad_accum_dtype'"),
        ({"torch_autocast": {"enabled": True, "dtype": "float16"}}, "erases the update"),
        ({"fp16": {"enabled": True}, "zero_optimization": {"stage": 0}}, "Use zero_stage=1"),
        ({"optimizer": {"type": "Muon"}}, "muon optimizer cannot be used"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}}}, "optim.schedule"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "use 'cpu'"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, "needs GPUs"),
        ({"zero_optimization": {"compute_grad_norm": False}}, "not finite"),
        ({"zero_optimization": {"stage3_module_granularity_threshold": 1000}}, "data_dependent"),
        ({"tensor_parallel": {"autotp_size": 2}}, "unsupported"),
        ([1], "expected a dict"),
    ],
)
def test_what_would_be_ignored_or_train_wrongly_is_refused(load, settings, words):
    with pytest.raises(UserError, match=words):
        load(settings)


def settings_of(config, parameters=10**6):
    return derive_settings(config, "generator", parameters=parameters, ranks=2, cuda=True)


def test_zero_plus_plus_passes_through_on_gpus(load):
    config = load(json.loads((PRESETS / "zero3_plus_plus_fp16.json").read_text()), cuda=True)
    assert settings_of(config)["zero_optimization"]["zero_quantized_gradients"] is True


@pytest.mark.parametrize(
    "settings",
    [
        {"bf16": {"enabled": True}},
        {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}, "communication_data_type": "fp16"},
        {"fp16": {"enabled": True}, "communication_data_type": "fp32"},
    ],
)
def test_quantised_gradients_are_refused_unless_they_are_scaled_fp16(load, settings):
    with pytest.raises(UserError, match="read any gradient as fp16"):
        load(settings | {"zero_optimization": {"stage": 3, "zero_quantized_gradients": True}}, cuda=True)


@pytest.mark.parametrize("name", ["prefetch_bucket_size", "max_live_parameters", "max_reuse_distance"])
@pytest.mark.parametrize("prefix", ["", "stage3_"])
def test_either_spelling_of_a_stage_3_limit_replaces_our_default(load, prefix, name):
    zero = settings_of(load({"zero_optimization": {prefix + name: 64}}))["zero_optimization"]
    assert [zero[key] for key in zero if key.endswith(name)] == [64]


def test_buckets_follow_the_model_unless_the_json_sets_them(load):
    sizes = [
        settings_of(load({}), count)["zero_optimization"]["reduce_bucket_size"]
        for count in (800, 320 * 10**6, 10**10)
    ]
    assert sizes == [800, 10**7, 2**26]
    assert (
        settings_of(load({"zero_optimization": {"reduce_bucket_size": 64}}))["zero_optimization"][
            "reduce_bucket_size"
        ]
        == 64
    )


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.json")))
def test_a_preset_is_found_by_name_and_sets_its_stage(preset):
    engine = load_config("video_vae/wfvae_s", [f"engine.deepspeed={preset}"]).engine
    check_settings(engine, cuda=True)
    assert engine.zero_stage == int(preset[4])
