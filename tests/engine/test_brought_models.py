"""A user's model trains as in a plain loop, or is refused with the cause and the way out."""

import copy
import functools

import pytest
import torch

import ds_train
from tests.support import brought as models
from tests.support.brought import Rows, brought
from tests.support.commands import command
from tests.support.jobs import lines, quick, tensors, train


@functools.cache
def trained_plainly(trait):
    """Return the network and each step's loss. It shares no code with the product."""
    net = models.Brought(trait).nets["main"]
    net = net.float() if trait == "BuiltInBf16" else net
    trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.SGD(trained, lr=0.1, momentum=0.5), []
    for step in range(5):
        gradients, total, weights = [torch.zeros_like(parameter) for parameter in trained], 0, 0
        for index in range(4):
            twin = copy.deepcopy(net)  # Each micro-batch starts from the step's buffers and extra state.
            loss = twin.loss(Rows()[index].x[None], index, step)
            if loss.weight:
                total, weights = (
                    total + float(loss.weight * torch.as_tensor(loss.value).detach()),
                    weights + loss.weight,
                )
                if torch.as_tensor(loss.value).requires_grad:
                    (loss.weight * loss.value).backward()
            for gradient, parameter in zip(
                gradients, (p for p in twin.parameters() if p.requires_grad), strict=True
            ):
                gradient += 0 if parameter.grad is None else parameter.grad
        for name, buffer in twin.named_buffers():
            setattr(net, name, buffer)
        if isinstance(net.block, models.Annealed):
            net.block.set_extra_state(twin.block.get_extra_state())
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.grad = gradient / weights
        torch.nn.utils.clip_grad_norm_(trained, 0.4)
        optimizer.step()
        losses.append(total / float(weights))
    return net, losses


def assert_matches_plain_loop(run, trait):
    (plain, losses), ours = trained_plainly(trait), ds_train.load_model(run)
    assert (plain.stem.weight - models.Brought(trait).nets["main"].stem.weight).abs().max() > 1e-3
    for (name, tensor), expected in zip(ours.state_dict().items(), plain.state_dict().values(), strict=True):
        if not isinstance(tensor, torch.Tensor):
            assert tensor == expected, name
        elif tensor.itemsize >= 4 and (tensor.is_floating_point() or tensor.is_complex()):
            torch.testing.assert_close(
                tensor, expected, rtol=0, atol=1e-6, msg=lambda text, name=name: f"{name}: {text}"
            )
        else:
            assert tensor.dtype == expected.dtype and tensor.tolist() == expected.tolist(), name
    assert [line["train/main/loss"] for line in lines(run)] == pytest.approx(losses, abs=1e-5)


STAGE_3 = ["engine.zero_stage=3"]
CASES = [
    ("BuiltInBf16", 0, 1),
    ("BuiltInBf16", 3, 2),
    ("ChannelsLast", 2, 1),
    ("ChannelsLast", 3, 2),
    ("ConstantBeforeForward", 0, 2),
    ("ConstantBeforeForward", 1, 1),
    ("ConstantBeforeForward", 2, 1),
    ("ConstantBeforeForward", 2, 2),
    ("ConstantBeforeForward", 3, 1),
    ("ConstantBeforeForward", 3, 2),
    ("ConstantAfterForward", 3, 2),
    ("UnusedOutput", 3, 2),
    ("ObjectOutputs", 3, 2),
    ("AwkwardWholeBlock", 3, 2),
    ("GradientPenalty", 3, 2),
    ("AdaptiveWeight", 3, 2),
    ("ReentrantTwice", 2, 2),
    ("ReentrantTwice", 3, 2),
    ("TwiceInOneCheckpoint", 3, 2),
    ("ReentrantBranch", 2, 2),
    ("OwnReentrant", 1, 2),
    ("Weighted", 0, 2),
    ("Weighted", 1, 1),
    ("Weighted", 2, 2),
    ("Weighted", 3, 2),
    ("MaskedMean", 0, 1),
    ("WeightedWithoutAGradient", 1, 1),
    ("MaskedMean", 2, 2),
    ("MaskedMean", 3, 2),
]
QUICK = [
    ("BuiltInBf16", 0, 1),
    ("ConstantBeforeForward", 3, 2),
    ("GradientPenalty", 3, 2),
    ("Weighted", 2, 2),
    ("MaskedMean", 3, 2),
]


@pytest.mark.device
@pytest.mark.parametrize(("trait", "stage", "ranks"), quick(CASES, *QUICK))
def test_it_trains_as_in_a_plain_loop(run, trait, stage, ranks):
    train(brought(trait), run, f"engine.zero_stage={stage}", ranks=ranks).ok()
    assert_matches_plain_loop(run, trait)
    if trait == "Weighted":  # Samples of 2, 3 and 5 rows count.
        assert lines(run)[-1]["train/main/rows"] == pytest.approx((2 * 2 + 3 * 3 + 5 * 5) / 10)


@pytest.mark.slow
def test_marked_blocks_train_under_a_penalty_and_in_a_gan_with_buckets_that_hold_them_twice(run, tmp_path):
    train(
        brought("PenaltyThroughMarkedBlock"), run, "engine.zero_stage=3", "engine.deepspeed=None", ranks=2
    ).ok()
    assert_matches_plain_loop(run, "PenaltyThroughMarkedBlock")
    duel = brought(None, task=dict(type="Duel"))
    train(duel, tmp_path / "whole", "engine.zero_stage=0").ok()
    train(duel, tmp_path / "sharded", "engine.zero_stage=3", "engine.deepspeed=None", ranks=2).ok()
    torch.testing.assert_close(tensors(tmp_path / "sharded"), tensors(tmp_path / "whole"), rtol=0, atol=1e-6)


@pytest.mark.parametrize("trait", ["OddBuffers", pytest.param("ExtraState", marks=pytest.mark.slow)])
def test_its_other_state_survives_a_resume_on_another_layout_and_an_export(run, tmp_path, trait):
    train(brought(trait), run, "engine.zero_stage=3", "train.stop_at=2", ranks=2).ok()
    train(brought(trait), run, "engine.zero_stage=1").ok()
    assert_matches_plain_loop(run, trait)
    assert command("convert", run, tmp_path / "export") == 0
    exported, x = ds_train.load_model(tmp_path / "export"), Rows()[0].x
    torch.testing.assert_close(exported(x, 0), copy.deepcopy(trained_plainly(trait)[0])(x, 0))


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_constant_that_is_not_finite_skips_the_step(run, stage):
    result = train(brought("InfiniteConstant"), run, f"engine.zero_stage={stage}", ranks=2).ok()
    assert [line["train/main/skipped"] for line in lines(run)] == [0, 1, 2, 2, 2], result.out


@pytest.mark.parametrize(
    ("trait", "options", "words"),
    [
        ("Complex", [], ["main.filter", "complex", "view_as_real"]),
        ("Lazy", [], ["main.block.weight", "lazy", "Call the network once"]),
        ("TiedByData", [], ["main.stem.weight is main.head.weight", "share their memory"]),
        ("OpaqueExtraState", [], ["main.block._extra_state", "get_extra_state"]),
        (
            "Plain",
            ["task.sharing=True"],
            ["share a layer", "main.stem.weight is other.0.weight", "one network"],
        ),
        ("Plain", ["data.train.type=Stream"], ["IterableDataset", "__getitem__"]),
        pytest.param("OwnReentrant", [], ["main.block", "reentrant", "zero_stage=1"], marks=pytest.mark.slow),
        pytest.param("CallsBackward", [], ["calls backward() itself"], marks=pytest.mark.slow),
        ("MaxNorm", [], ["main.table", "max_norm"]),
        pytest.param(
            "WritesItsCodebook", STAGE_3, ["main.codebook.weight", "buffer"], marks=pytest.mark.slow
        ),
        pytest.param("ClipsLate", [], ["writes to the parameter main.head.bias"], marks=pytest.mark.slow),
        pytest.param("FunctionalGradient", STAGE_3, ["torch.func", "zero_stage=2"], marks=pytest.mark.slow),
        pytest.param("GrowingBuffer", [], ["main.cache", "persistent=False"], marks=pytest.mark.slow),
    ],
)
def test_what_cannot_train_exactly_is_refused_by_name(run, trait, options, words):
    result = train(brought(trait), run, *options)
    assert result.statuses == [2] and all(word in result.err for word in words), result.err
    assert "Traceback" not in result.err and not list(run.glob("checkpoints/*"))


@pytest.mark.parametrize("trait", ["LateBranch", *quick([("ReentrantBranch",), ("PerturbsSome",)])])
def test_an_unmarked_branch_never_hangs_at_stage_3(run, trait):
    """No weight stays gathered, so the rank that goes on waits in a collective that never ends."""
    result = train(brought(trait), run, "engine.zero_stage=3", "train.hang_timeout=None", ranks=2, timeout=60)
    assert result.statuses == [2, 2], result.err
    assert "needs main." in result.err and "data_dependent = True" in result.err
