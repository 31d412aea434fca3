"""Test the video tokenizer's codes, causality, metrics and size checks."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_train.errors import UserError
from ds_train.models.tokenizer import FSQTokenizer, VideoTokenizer, transformer
from ds_train.models.tokenizer.quantizer import Quantizer
from tests.support.jobs import train


def small(**settings):
    torch.manual_seed(0)
    return FSQTokenizer(**dict(num_blocks=1, num_heads=2) | settings)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_of_the_1024_codes_has_its_own_id(dtype):
    digits = torch.tensor(list(itertools.product(range(4), repeat=5))).flip(1)
    latents = torch.tensor([-3, -0.35, 0.35, 3])[digits].to(dtype)
    with torch.autocast("cpu", torch.bfloat16):
        levels, ids = Quantizer(5, 4).quantize(latents)
    assert ids.tolist() == list(range(1024))
    torch.testing.assert_close(levels, torch.tensor([-1, -1 / 3, 1 / 3, 1])[digits])


@given(st.integers(1, 7), st.integers(2, 21), st.integers(0, 2**32))
def test_ids_give_back_the_levels(dimensions, bins, seed):
    latents = 3 * torch.randn(50, dimensions, generator=torch.Generator().manual_seed(seed)).bfloat16()
    levels, ids = (quantizer := Quantizer(dimensions, bins)).quantize(latents)
    assert ids.min() >= 0 and ids.max() < bins**dimensions
    assert quantizer.levels(ids).equal(levels)
    assert (levels - latents.float().tanh()).abs().max() <= 1 / (bins - 1) + 1e-6


@torch.no_grad()
def test_a_frame_depends_on_no_later_one():
    model, video = small(), torch.rand(2, 5, 3, 8, 12)
    torch.testing.assert_close(model.latents(video[:, :3]), model.latents(video)[:, :3])
    ids = model.encode(video)
    torch.testing.assert_close(model.decode(ids[:, :1]), model.decode(ids)[:, :1])
    assert not torch.allclose(model.decode(ids[:, 1:]), model.decode(ids)[:, 1:], atol=1e-3)


@torch.no_grad()
def test_large_frames_are_attended_in_parts(monkeypatch):
    model, video = small(), torch.rand(2, transformer.FEW_FRAMES + 1, 3, 8, 12)
    whole = model.latents(video)
    monkeypatch.setattr(transformer, "MAX_HEADS", 5)
    torch.testing.assert_close(model.latents(video), whole)


@torch.no_grad()
def test_usage_and_perplexity_count_the_whole_set():
    task = VideoTokenizer(small())
    videos = [torch.randint(low, low + 90, (2, 2, 16, 16, 3), dtype=torch.uint8) for low in (0, 160)]
    ids = [task.model.encode(video.movedim(-1, 2) / 127.5 - 1) for video in videos]
    records = [record for video in videos for record in task.evaluate({"video": video})]
    metrics = task.summarize([{key: value.tolist() for key, value in record.items()} for record in records])
    shares = torch.cat(ids).unique(return_counts=True)[1] / torch.cat(ids).numel()
    assert (
        metrics["codebook_usage"]
        == len(shares) / 1024
        > max(len(video_ids.unique()) for video_ids in ids) / 1024
    )
    assert metrics["perplexity"] == pytest.approx(math.exp(torch.special.entr(shares).sum()))
    logged = task.loss("tokenizer", {"video": videos[0]}, 0).terms["codebook_usage"]
    assert logged == len(ids[0].unique()) / 1024


@pytest.mark.parametrize(
    ("settings", "words"), [(dict(num_heads=5), "multiple of num_heads"), (dict(latent_dim=16), "the limit")]
)
def test_impossible_sizes_are_refused(settings, words):
    with pytest.raises(UserError, match=words):
        small(**settings)


def test_a_frame_size_is_refused_before_training(run):
    result = train("tokenizer/tiny", run, "data.val.size=30")
    assert result.statuses == [2] and "Use 28 or 32" in result.err
    assert not (run / "metrics.jsonl").exists()
