"""Test the video VAE's chunking, adversarial training and validation."""

import pytest
import torch
import torch.nn.functional as F

from ds_train.errors import UserError
from ds_train.models.common.pixels import to_model_input
from ds_train.models.video_vae import WFVAE, PatchDiscriminator3D, VideoVAE, losses
from ds_train.models.video_vae.layers import GroupNorm, Residual


def small(**settings):
    torch.manual_seed(0)
    flows = dict(encoder_energy_flow_hidden_size=8, decoder_energy_flow_hidden_size=8)
    return WFVAE(
        **dict(latent_dim=2, base_channels=8, norm_type="layernorm", t_interpolation="trilinear", **flows)
        | settings
    ).eval()


def clip(frames, side=16):
    return torch.randint(256, (1, frames, side, side, 3), dtype=torch.uint8)


@pytest.mark.parametrize(
    "settings", [{}, dict(t_interpolation="nearest"), dict(temporal_compression=8)], ids=str
)
@torch.no_grad()
def test_chunks_equal_one_pass_at_every_length(settings):
    model = small(decoder_num_resblocks=1, encoder_num_resblocks=1, **settings)
    step = model.temporal_compression
    for k in range(10):
        video = to_model_input(clip(1 + step * k, side=8))
        posterior = model.encode(video)
        whole = model.decode(posterior.mean)
        assert whole.shape == video.shape
        for frames in (step, 2 * step, 4 * step):
            torch.testing.assert_close(model.encode(video, frames), posterior, rtol=0, atol=1e-5)
            torch.testing.assert_close(model.decode(posterior.mean, frames), whole, rtol=0, atol=1e-5)
        single = torch.cat(list(model.decode_chunks(posterior.mean.split(1, dim=2))), dim=2)
        torch.testing.assert_close(single, whole, rtol=0, atol=1e-5)


@torch.no_grad()
def test_no_layer_sees_more_than_a_chunk():
    model, longest = small(), []
    for block in model.modules():
        if isinstance(block, Residual):
            block.register_forward_pre_hook(lambda _, inputs: longest.append(inputs[0].shape[1]))
    model.decode(model.encode(to_model_input(clip(37, side=8)), 8).mean, 8)
    assert max(longest) == 5


@pytest.mark.parametrize("call", [WFVAE.encode, WFVAE.forward])
def test_a_length_that_would_lose_frames_is_refused(call):
    with pytest.raises(UserError, match="Use 13 or 17"):
        call(small(), to_model_input(clip(16)))


def test_group_norm_spans_time_outside_the_first_blocks_and_cannot_chunk():
    x = torch.randn(2, 3, 4, 4, 64)
    frames = torch.stack([F.group_norm(x[:, t].permute(0, 3, 1, 2), 32, eps=1e-6) for t in range(3)], dim=2)
    torch.testing.assert_close(GroupNorm(64, per_frame=True)(x).movedim(-1, 1), frames)
    torch.testing.assert_close(
        GroupNorm(64, per_frame=False)(x).movedim(-1, 1), F.group_norm(x.movedim(-1, 1), 32, eps=1e-6)
    )
    model = WFVAE(2, 32, 1, 1, 32, 32)
    assert {
        name.split(".")[1] for name, module in model.named_modules() if getattr(module, "per_frame", False)
    } == {"down1"}
    assert model(to_model_input(clip(5))).video.shape == (1, 3, 5, 16, 16)
    with pytest.raises(UserError, match="layernorm"):
        model.encode(to_model_input(clip(5)), 4)


def test_the_discriminator_takes_odd_steps_from_its_start():
    task = VideoVAE(small(), PatchDiscriminator3D(2, 1), disc_start=3)
    assert "".join(task.active_net(step)[0] for step in range(8)) == "gggdgdgd"
    assert ["adversarial" in task.loss("generator", {"video": clip(5)}, step).terms for step in (2, 4)] == [
        False,
        True,
    ]
    assert {VideoVAE(small()).active_net(step) for step in range(4)} == {"generator"}


def test_softplus_loss_is_binary_cross_entropy():
    critic, real, fake = PatchDiscriminator3D(2, 1).eval(), to_model_input(clip(5)), to_model_input(clip(5))
    logits = torch.cat([critic(real), critic(fake)])
    expected = F.binary_cross_entropy_with_logits(
        logits, torch.stack([torch.ones_like(logits[0]), torch.zeros_like(logits[0])])
    )
    torch.testing.assert_close(
        VideoVAE(small(), critic, disc_loss="softplus").discriminator_loss(real, fake).value, expected
    )


def test_the_adversarial_gradient_survives_fp16():
    """Behind a mean over many logits, it would round to zero."""
    torch.manual_seed(0)
    critic, video = PatchDiscriminator3D(4, 2).eval(), to_model_input(clip(5, side=96)).requires_grad_()
    exact = torch.autograd.grad(critic(video).mean(), video)[0]
    with torch.autocast("cpu", torch.float16):
        logits = critic(video).float()
    naive = torch.autograd.grad(logits.mean(), video, retain_graph=True)[0]
    ours = losses.gradient_of_mean(logits.mean(), video, logits.numel())
    assert (naive - exact).norm() > 0.2 * exact.norm()
    assert (ours - exact).norm() < 0.05 * exact.norm()


def test_validation_feeds_the_training_range_and_scores_clamped_frames():
    task, frames, fed = VideoVAE(small()), clip(5), []
    task.model.encoder.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0]))
    task.model.decoder.conv_out.bias.data[:3] += 1e3  # All white, once it is clamped.
    (record,) = task.evaluate({"video": frames})
    assert (fed[0].min(), fed[0].max()) == (-1, 1)
    errors = (1 - frames[0] / 255).square().mean(dim=(1, 2, 3))
    assert record["psnr"].item() == pytest.approx((-10 * errors.log10()).mean().item())
    assert "flicker" not in task.evaluate({"video": clip(1)})[0]
