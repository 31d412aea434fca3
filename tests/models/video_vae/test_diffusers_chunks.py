"""diffusers' autoencoders over a video in chunks, against the library's one call on all of it."""

import pytest
import torch

from ds_train.models.video_vae.adapter import Adapter
from ds_train.models.video_vae.diffusers_models import diffusers_vae
from tests.models.video_vae.test_diffusers_vae import LTX, MODELS, WAN_2_2

LTX_0_9_5 = dict(
    down_block_types=["LTXVideo095DownBlock3D"] * 4,
    block_out_channels=[8] * 5,
    downsample_type=["spatial", "temporal", "spatiotemporal", "spatiotemporal"],
    spatio_temporal_scaling=[True] * 4,
    decoder_block_out_channels=[8, 16, 32],
    decoder_layers_per_block=[1] * 4,
    decoder_spatio_temporal_scaling=[True] * 3,
    decoder_inject_noise=[False] * 4,
    upsample_residual=[True] * 3,
    upsample_factor=[2] * 3,
    timestep_conditioning=True,
    spatial_compression_ratio=16,
    temporal_compression_ratio=8,
)
CASES = {
    **{name.removeprefix("AutoencoderKL"): (name, {}) for name in MODELS},
    "Wan 2.2": ("AutoencoderKLWan", WAN_2_2),
    "LTX 0.9.5": ("AutoencoderKLLTXVideo", LTX_0_9_5),
    "LTX, causal the other way": ("AutoencoderKLLTXVideo", dict(encoder_causal=False, decoder_causal=True)),
}


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def built(name, changes):
    return Adapter(diffusers_vae(architecture=name, config=MODELS[name][0] | changes).eval())


def in_chunks(method, clip, frames):
    return torch.cat(list(method(clip.split(frames, dim=2), clip.shape[2])), dim=2)


def assert_as_in_one_call(model, frames, chunk_frames, height, width):
    video = torch.rand(1, 3, frames, height, width) * 2 - 1
    latent = model.encode(video).mean
    torch.testing.assert_close(in_chunks(model.encode_video, video, chunk_frames), latent, rtol=0, atol=1e-4)
    decoded = in_chunks(model.decode_video, latent, max(1, chunk_frames // 4))
    torch.testing.assert_close(decoded, model.decode(latent), rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_chunks_give_the_result_of_one_call(case):
    model = built(*CASES[case])
    for frames, chunk_frames in [(1, 16), (9, 16), (17, 3), (25, 7), (41, 16)]:
        assert_as_in_one_call(model, frames, chunk_frames, 16, 16)


@pytest.mark.parametrize("name", MODELS)
def test_they_do_with_spatial_tiling_too(name):
    model = built(name, {})
    model.vae.enable_tiling(32, 32, *[0.5 if "Cog" in name else 16] * 2)
    assert_as_in_one_call(model, 17, 8, 16, 48)


@pytest.mark.parametrize("name", MODELS)
def test_a_longer_video_is_read_no_further_ahead_and_makes_no_larger_tensor(name):
    model, largest = built(name, {}), []
    for layer in model.vae.modules():
        if isinstance(layer, torch.nn.Conv3d):
            layer.register_forward_hook(lambda _, __, output: largest.append(output.numel()))
    peaks = []
    for count in (20, 24) if "LTX" in name else (4, 6):  # LTX's decoder looks 17 latent frames ahead.
        clips = (torch.zeros(1, 3, 8 + (number == 0), 16, 16) for number in range(count))
        latents = model.encode_video(clips, 1 + 8 * count)
        video = model.decode_video(latents, 1 + 8 * count // model.temporal_compression)
        frames = next(video).shape[2]
        assert clips.gi_frame is not None, "the first frames come out before the last go in"
        assert frames + sum(clip.shape[2] for clip in video) == 1 + 8 * count
        peaks.append(max(largest))
    assert peaks[0] == peaks[1]


def test_cogvideox_decodes_an_even_count_of_latent_frames_as_the_library_does():
    model, latent = built("AutoencoderKLCogVideoX", {}), torch.randn(1, 2, 6, 2, 2)
    torch.testing.assert_close(in_chunks(model.decode_video, latent, 4), model.decode(latent))


def test_the_noise_that_ltx_adds_leaves_no_seam():
    model = built("AutoencoderKLLTXVideo", LTX | dict(decoder_inject_noise=[True] * 5))
    for name, parameter in model.vae.named_parameters():
        if "per_channel_scale" in name:
            parameter.fill_(1)
    latent, results = torch.randn(1, 4, 6, 2, 2), []
    for seed, frames in [(0, 6), (0, 1), (1, 6)]:
        torch.manual_seed(seed)
        results.append(in_chunks(model.decode_video, latent, frames))
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=1e-4)
    assert not results[0].allclose(results[2], atol=1e-2)
