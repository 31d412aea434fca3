"""Recomputation and the faster forms of the layers change no gradient, and add no product."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from ds_train.config.schema import Engine
from ds_train.engine.blocks import prepare_blocks
from ds_train.models.common import recompute
from ds_train.models.detection.networks.actionformer import TransformerBlock
from ds_train.models.detection.networks.layers import Conv
from ds_train.models.tokenizer.transformer import FEW_FRAMES, Attention, Block
from ds_train.models.video_vae import WFVAE
from ds_train.models.video_vae.layers import CausalConv, LayerOptions, Residual
from ds_train.models.video_vae.stream import WHOLE_VIDEO
from ds_train.monitor.flops import FlopCounter
from tests.support.jobs import quick, tensors, train
from tests.support.tiny import shrunk

BLOCKS = {
    "video_vae": lambda: (
        Residual(4, 6, LayerOptions("layernorm", 0.3, True, True)),
        (1, 3, 4, 4, 4),
        WHOLE_VIDEO,
    ),
    "tokenizer": lambda: (Block(8, 2, 12), (2, 3, 4, 8)),
    "detection": lambda: (TransformerBlock(8, 2, 5, 1, 0.0, 0.0), (2, 8, 6), torch.ones(2, 6).bool()),
    "detection's convolution": lambda: (Conv(4, 6, 3), (2, 4, 7)),
}


def outcome(module, forward, x):
    """The output and all gradients."""
    torch.manual_seed(0)
    output = forward(x := x.clone().requires_grad_())
    slope = torch.linspace(-1, 1, output.numel(), dtype=x.dtype).view(output.shape)
    module.zero_grad()
    output.backward(slope)
    return output, [leaf.grad for leaf in (x, *module.parameters())]


@pytest.mark.parametrize("name", BLOCKS)
def test_recomputing_gives_the_same_bits_without_another_dense_product(monkeypatch, name):
    block, shape, *others = BLOCKS[name]()
    x, results, done, logged = torch.randn(shape), [], [], FlopCounter(enabled=True, warm_up=0)
    for kind in ("recomputed", "kept"):
        with logged.counting(kind):
            results.append(outcome(block, lambda x: block(x, *others), x))
        with FlopCounterMode(display=False) as counter:
            outcome(block, lambda x: block(x, *others), x)
        done.append(counter.get_total_flops())
        monkeypatch.setattr(recompute, "checkpoint", lambda method, *arguments, **_: method(*arguments))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    depthwise = 3 * 2 * 3 * x.numel() if name == "detection" else 0  # Three, with three taps each.
    assert done[0] == done[1] + depthwise
    assert logged.flops_per_kind["recomputed"] == logged.flops_per_kind["kept"] > 0


def norms_and_activations_run(block, x, *others):
    with torch.profiler.profile() as profile:
        outcome(block, lambda x: block(x, *others), x)
    return sum(event.name in ("aten::silu", "aten::layer_norm") for event in profile.events())


@pytest.mark.parametrize(("name", "recomputed"), [("video_vae", 4), ("tokenizer", 1), ("detection", 3)])
def test_the_switch_stops_the_recomputing_of_one_network_alone(name, recomputed):
    (keeping, shape, *others), (usual, *_) = BLOCKS[name](), BLOCKS[name]()
    prepare_blocks(usual, Engine())
    prepare_blocks(keeping, Engine(recompute_cheap_ops=False))
    counts = [norms_and_activations_run(block, torch.randn(shape), *others) for block in (usual, keeping)]
    assert counts[0] - counts[1] == recomputed


@pytest.mark.parametrize(("name", "stage"), quick([("video_vae/tiny", 3), ("detection/tiny_e2e", 2)]))
def test_a_run_that_resumes_with_the_switch_off_ends_on_the_same_bits(tmp_path, name, stage):
    config = shrunk(name) | dict(train=dict(length=3), evaluation={})
    config["data"] |= dict(batch_size=config["data"]["micro_batch_size"], val=None)
    config["engine"]["zero_stage"] = stage
    train(config, whole := tmp_path / "whole").ok()
    train(config, resumed := tmp_path / "resumed", "train.stop_at=1").ok()
    result = train(config, resumed, "engine.recompute_cheap_ops=False").ok()
    assert "changed engine.recompute_cheap_ops: True -> False" in result.out + result.err
    torch.testing.assert_close(tensors(resumed), tensors(whole), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_that_recomputes_compiles_into_one_graph(name):
    block, shape, *others = BLOCKS[name]()
    x, compiled = torch.randn(shape), torch.compile(block, fullgraph=True, backend="aot_eager")
    ours, eager = (
        outcome(block, lambda x, module=module: module(x, *others), x) for module in (compiled, block)
    )
    torch.testing.assert_close(ours, eager)


def test_a_graph_can_be_walked_twice():
    conv, x = Conv(4, 6, 3), torch.randn(2, 4, 7, requires_grad=True)
    loss = conv(x).square().sum()
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert first.equal(second) and first.any()


def test_chunks_train_like_a_whole_clip():
    flows = dict(encoder_energy_flow_hidden_size=4, decoder_energy_flow_hidden_size=4)
    model, latent = WFVAE(2, 4, 1, 1, norm_type="layernorm", **flows), torch.randn(1, 2, 3, 1, 1)
    whole, chunked = (outcome(model.decoder, lambda z, n=n: model.decode(z, n), latent) for n in (None, 4))
    torch.testing.assert_close(chunked, whole, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", BLOCKS)
def test_lent_weights_get_the_gradients_that_they_get_at_home(name):
    (block, shape, *others), (lender, *_) = BLOCKS[name](), BLOCKS[name]()
    x, own, lent = torch.randn(shape), list(block.parameters()), dict(lender.named_parameters())
    abroad = outcome(lender, lambda x: torch.func.functional_call(block, lent, (x, *others)), x)
    torch.testing.assert_close(abroad, outcome(lender, lambda x: lender(x, *others), x), rtol=0, atol=0)
    assert all(now is before for now, before in zip(block.parameters(), own, strict=True))


@pytest.mark.parametrize("training", [False, True])
def test_a_model_that_recomputes_works_with_torch_func(training):
    conv, x = Conv(4, 6, 3).train(training), torch.randn(2, 4, 7, requires_grad=True)
    expected = torch.autograd.grad(conv(x).sum(), x)[0]
    torch.testing.assert_close(torch.func.grad(lambda x: conv(x).sum())(x), expected)


@given(st.sampled_from([1, 3, 5]), st.integers(1, 2), st.sampled_from([1, 2, 4]), st.integers(1, 9))
def test_the_sequence_convolution_is_torchs(kernel, stride, groups, steps):
    conv, x = Conv(4, 8, kernel, stride, groups).double(), torch.randn(2, 4, steps).double()
    torch.nn.init.normal_(conv.bias)

    def usual(x):
        return F.conv1d(x, conv.weight, conv.bias, stride, kernel // 2, groups=groups)

    torch.testing.assert_close(outcome(conv, conv, x), outcome(conv, usual, x))


@given(st.integers(1, 2), st.integers(1, 7))
def test_a_lone_clip_is_convolved_like_one_of_a_batch(stride, frames):
    conv, x = CausalConv(3, 5, stride).double(), torch.randn(1, frames, 4, 6, 3).double()
    torch.testing.assert_close(
        outcome(conv, conv, x), outcome(conv, lambda x: conv(torch.cat([x, x]))[:1], x)
    )


@given(st.integers(1, FEW_FRAMES))
def test_a_short_clip_is_attended_like_the_start_of_a_long_one(frames):
    attention, x = Attention(8, 2, temporal=True), torch.randn(2, FEW_FRAMES + 1, 3, 8)
    short = outcome(attention, lambda x: attention(x[:, :frames]), x)
    torch.testing.assert_close(short, outcome(attention, lambda x: attention(x)[:, :frames], x))
