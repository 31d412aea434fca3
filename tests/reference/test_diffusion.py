"""RVD against outputs of the original implementation. DS_TRAIN_VECTORS names other cases."""

import itertools
import math
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from ds_train.config.load import load_config
from ds_train.models.diffusion import RVD, VideoDiffusion, original
from ds_train.models.diffusion.noise_schedule import NoiseSchedule
from tests.support.vectors import VECTORS, assert_matches, cases_of, count

CASES = cases_of("rvd")


def build(folder, case, pred_mode):
    unet, predictor = case["model"]["denoise_fn"], case["model"].get("transform_fn")
    model = RVD(
        channels=unet["channels"],
        dim=unet["dim"],
        dim_mults=unet["dim_mults"],
        context_dim_factor=unet["context_dim_factor"],
        transform_dim_factor=predictor["dim"] // unet["dim"] if predictor else 1,
        transform_dim_mults=predictor["dim_mults"] if predictor else None,
        timesteps=case["model"]["diffusion"]["timesteps"],
        pred_mode=pred_mode,
    )
    model.load_state_dict(original.translate_weights(load_file(folder / "weights.safetensors")))
    return model.eval()


def training(folder, case, given):
    """The original's clips have time first, and ours the batch."""
    video, noise, found = given["video"].transpose(0, 1), given["train_noise"].transpose(0, 1), {}
    for mode, kind in itertools.product(["noise", "pred_true"], ["l1", "l2"]):
        model = build(folder, case, mode)
        with patch("torch.randint", return_value=given["t"]), patch("torch.randn", return_value=noise):
            loss = VideoDiffusion(model, kind).loss(
                "diffusion", {"video": (video.movedim(2, -1) + 1) * 127.5}, 0
            )
        found[f"loss_{mode}_{kind}"] = loss.value
        if (mode, kind) == ("noise", "l1"):
            loss.value.backward()
            found["grad_mu_weight"] = model.predictor and model.predictor.out.weight.grad
            found["grad_context_conv"] = model.context.blocks[0].first.conv.weight.grad
    denoised, context = (
        model(video, given["t"], noise),
        [level[:, -1] for level in model.context(video[:, :2])],
    )
    return found | {
        "mu": denoised.guess.transpose(0, 1),
        "noisy": denoised.noisy.transpose(0, 1),
        "denoiser_out": denoised.output.transpose(0, 1),
        "time_embedding": model.unet.embedding(given["t_large"], torch.float32),
        "denoiser_out_t_large": model.unet(denoised.noisy[:, 0], given["t_large"], context),
        **{f"context_{level}": state for level, state in enumerate(context)},
    }


def sample(folder, case, given):
    settings, first = case["model"]["diffusion"], given["video"][: case["context_frames"]]
    draws = iter(given["sample_noise"][:, :-1].flatten(0, 1))  # The original multiplies the last by zero.
    forecast = build(folder, case, settings["pred_mode"]).forecast(
        first.transpose(0, 1),
        case["generated_frames"],
        sampler="ancestral",
        clip_noise=settings["clip_noise"],
        noise=draws.__next__,
    )
    return torch.cat([first, forecast.transpose(0, 1)])


def schedule(name):
    kind, _, steps = name.rpartition("_")
    process = NoiseSchedule(int(steps))
    logs = [math.log(max(process.variance(step), 1e-20)) for step in range(process.steps)]
    tables = {
        "betas": process.betas,
        "alphas_cumprod": process.alpha_bars[:-1],
        "posterior_log_variance_clipped": logs,
    }
    return torch.tensor(tables[kind])


def test_there_is_a_case():
    assert CASES, f"no rvd case in {VECTORS}"


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_every_tensor_matches_the_original(folder):
    case, reference = CASES[folder], load_file(folder / "io.safetensors")
    ours = training(folder, case, reference) | {"sample": sample(folder, case, reference)}
    for name in case["tensors"].keys() - {"video", "t", "t_large", "train_noise", "sample_noise"}:
        assert_matches(case, name, ours[name] if name in ours else schedule(name), reference[name])


@pytest.mark.parametrize(
    ("recipe", "options", "counts"),
    [
        ("rvd_64", [], (18_744_291, 13_750_032, 5_117_091)),
        ("rvd_64_grey", [], (18_743_233, 13_749_072, 5_115_265)),
        ("rvd_128", [], (18_951_683, 12_991_296, 11_670_723)),
        ("rvd_128", ["task.model.channels=1"], (18_950_273, 12_990_016, 11_668_289)),
    ],
)
def test_the_recipes_have_the_published_parameter_counts(recipe, options, counts):
    with torch.device("meta"):
        model = load_config(f"diffusion/{recipe}", options).task.arguments["model"].build()
    assert (count(model.unet), count(model.context), count(model.predictor)) == counts
    assert count(model) == sum(counts)
