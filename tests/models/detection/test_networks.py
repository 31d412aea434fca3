"""What the stored cases of the original do not reach."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ds_train.config.component import build_task
from ds_train.config.load import load_config
from ds_train.errors import UserError
from ds_train.models.detection.networks.actionformer import Conv1DTransformerProj, local_attention
from ds_train.models.detection.networks.tridet import TriDetProj
from ds_train.optim.groups import parameter_groups, unmatched_rule_errors
from ds_train.weights.warm_start import load_initial_weights


def task_of(name, *options):
    config = load_config(f"detection/{name}", options)
    return config, build_task(config.task)[0]


@given(st.integers(1, 100), st.integers(1, 40), st.floats(0, 1))
def test_local_attention_is_full_attention_under_a_band(steps, reach, share):
    query, key, value = torch.randn(3, 2, steps, 2, 4)
    mask = torch.arange(steps) < torch.tensor([[steps], [max(1, round(share * steps))]])
    band = (torch.arange(steps) - torch.arange(steps)[:, None]).abs() <= reach
    full = F.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (query, key, value)), band & mask[:, None, None]
    )
    ours = local_attention(query, key, value, mask, reach)
    torch.testing.assert_close(ours[mask], full.transpose(1, 2)[mask])
    assert ours.isfinite().all()


def test_sliced_inputs_and_average_pooling_have_the_originals_tensors():
    x, mask = torch.randn(1, 10, 16), torch.ones(1, 16, dtype=torch.bool)
    sliced = Conv1DTransformerProj([4, 6], [8, 8], arch=(1, 1, 1), max_seq_len=16)
    averaged = TriDetProj(10, 16, 8, arch=(1, 1, 1), downsample_type="avg", max_seq_len=16)
    assert sliced.state_dict()["proj.1.conv.weight"].shape == (8, 6, 1)
    assert averaged.state_dict()["branch.0.downsample.1.weight"].shape == (16, 16, 1)
    for projection in (sliced, averaged):
        assert [tuple(level.shape) for level in projection(x, mask)[0]] == [(1, 16, 16), (1, 16, 8)]


@pytest.mark.slow
@pytest.mark.parametrize("data", ["thumos", "anet"])
@pytest.mark.parametrize(
    ("model", "adapter_rates"), [("actionformer", None), ("tridet", None), ("adatad", (2e-4, 1e-4))]
)
def test_a_recipe_builds_and_decays_only_weights(model, data, adapter_rates):
    config, task = task_of(f"{model}_{data}")
    assert not list(unmatched_rule_errors(config.optim, task.nets))
    groups = {
        p: group for group in parameter_groups("detector", task.model, config.optim) for p in group["params"]
    }
    for name, parameter in task.model.named_parameters():
        assert (parameter in groups) == ("backbone" not in name or "adapter" in name), name
        if parameter in groups:
            assert (groups[parameter].get("weight_decay") != 0) == (
                name.endswith("weight") and parameter.ndim > 1
            ), name
        if "adapter" in name:
            rate = groups[parameter]["lr_mult"] * config.optim.optimizer.arguments["lr"]
            assert rate == pytest.approx(adapter_rates[data == "anet"])
    assert config.evaluation.every != config.evaluation.test_every and config.data.test


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("task.model.neck.num_levels=4", "projection gives 3 levels, and neck takes 4"),
        ("task.model.rpn_head.in_channels=8", "neck gives 32 channels, and rpn_head takes 8"),
        ("task.model.projection.attn_cfg.n_head=3", "n_head=3 does not divide"),
        ("task.model.projection.attn_cfg.n_mha_win_size=[3,3]", "has 2 entries, and arch gives 3 levels"),
        ("task.model.rpn_head.loss.cls_loss.type=FocalLos", "Did you mean 'FocalLoss'"),
        ("task.model.rpn_head.type=TriDetHead", "needs loss.iou_rate"),
    ],
)
def test_parts_that_do_not_fit_are_named(option, words):
    with pytest.raises(UserError, match=words):
        task_of("tiny", option)


@pytest.mark.slow
def test_a_hugging_face_videomae_gives_the_same_tokens_in_our_backbone(tmp_path):
    from transformers import VideoMAEConfig, VideoMAEForVideoClassification

    sizes = dict(image_size=32, num_frames=8, hidden_size=32, num_attention_heads=2, intermediate_size=128)
    theirs = VideoMAEForVideoClassification(
        VideoMAEConfig(**sizes, num_hidden_layers=2, layer_norm_eps=1e-6)
    ).eval()
    for parameter in theirs.parameters():
        parameter.data.normal_(std=0.2)
    theirs.save_pretrained(tmp_path)
    pretrain = f"task.model.backbone.custom.pretrain={tmp_path}"
    _, task = task_of("tiny_e2e", pretrain)
    load_initial_weights(task, [])
    chunks = torch.randn(6, 8, 3, 32, 32)
    with torch.no_grad():
        ours = task.model.backbone.backbone.eval()(chunks.transpose(1, 2)).flatten(2).mT
        torch.testing.assert_close(ours, theirs.videomae(chunks).last_hidden_state, rtol=1e-4, atol=1e-4)
    with pytest.raises(UserError, match=r"custom.pretrain: the file lacks blocks.2"):
        load_initial_weights(task_of("tiny_e2e", pretrain, "task.model.backbone.backbone.depth=3")[1], [])
