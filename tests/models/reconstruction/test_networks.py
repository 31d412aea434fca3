"""What the stored cases of the original do not reach."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

from ds_train.config.component import build_task
from ds_train.config.load import load_config
from ds_train.models.reconstruction import RobotScenes
from ds_train.models.reconstruction.alignment import alignment_scale
from ds_train.models.reconstruction.geometry import nearest_rotation
from ds_train.models.reconstruction.losses import loss_terms
from ds_train.models.reconstruction.metrics import score
from ds_train.models.reconstruction.targets import Targets, heat_maps
from tests.support.scenes import SIZE, scenes


def tiny(*options):
    torch.manual_seed(0)
    return build_task(load_config("reconstruction/tiny", options).task)[0]


def batch_of(folder, views=2, **settings):
    dataset = RobotScenes([scenes(folder, **settings)], views=views, size=SIZE)
    return default_collate([dataset[0], dataset[2]])


@pytest.mark.parametrize("views", [1, 2])
@pytest.mark.parametrize("lacking", ["nothing", "objects", "depth", "labels"])
def test_every_parameter_gets_a_finite_gradient_whatever_a_batch_lacks(tmp_path, views, lacking):
    """A rank whose graph missed a parameter would fall out of step with the others."""
    batch = batch_of(tmp_path, views, without=["mask", "qpos", "keypoint_2d"] * (lacking == "labels"))
    if lacking == "objects":
        batch["mask"][batch["mask"] == 150] = 50
    if lacking == "depth":
        batch["depth"].zero_()
    task = tiny()
    loss = task.loss("model", batch, 0)
    loss.value.backward()
    assert all(parameter.grad.isfinite().all() for parameter in task.model.parameters())
    empty = {
        "nothing": "",
        "objects": "object_point object_normal",
        "depth": "local_pts robot_point table_normal trans scale",
        "labels": "robot_point robot_mask keypoint keypoint_map",
    }[lacking].split() + ["trans", "rot"] * (views == 1)
    assert not any(loss.terms[name] for name in empty) and loss.value.isfinite()
    assert all(loss.terms[name] > 0 for name in {"local_pts", "rot", "robot_mask"} - set(empty))


def test_a_sample_without_depth_leaves_the_others_terms_and_records_alone(tmp_path):
    batch, task = batch_of(tmp_path), tiny()
    batch["depth"][1] = 0
    alone = {key: value[:1] for key, value in batch.items()}
    both, one = (task.loss("model", samples, 0).terms for samples in (batch, alone))
    for name in ("local_pts", "robot_point", "trans", "scale"):
        torch.testing.assert_close(both[name], one[name])
    first, second = task.evaluate(batch)
    torch.testing.assert_close(first, task.evaluate(alone)[0])
    assert "point_error" not in second and "abs_trans_error" in second


def test_the_truth_at_another_scale_has_no_error(tmp_path):
    targets = Targets.of(batch_of(tmp_path, 3), (), 0, 4)
    poses = targets.poses.clone()
    poses[..., :3, 3] /= 4
    outputs = dict(
        local_points=targets.points / 4,
        camera_poses=torch.linalg.inv(poses[:, 1:2]) @ poses,
        scale=torch.full((2, 1, 1), 4.0),
        abs_pose=targets.poses,
        camera_fxfycxcy=targets.intrinsics / torch.tensor([56, 42, 56, 42]),
    )
    for name, value in (*loss_terms(outputs, targets).items(), *score(outputs, targets)[1].items()):
        floor = 2e-3 if "rot" in name or "normal" in name else 1e-5  # Both angles are clamped.
        assert value == 1 if "acc" in name else value < floor, name


def test_the_robot_state_adds_nothing_at_first_and_can_be_learnt():
    model, images = tiny().model, torch.rand(1, 1, 3, 14, 14).expand(2, -1, -1, -1, -1)
    joints, wanted = torch.tensor([[0.0] * 9, [1.0] * 9]), torch.tensor([0.5, 1.5])
    assert model(images, joints)["local_points"].equal(model(images)["local_points"])
    optimizer = torch.optim.Adam(model.robot_qpos_encoder.parameters(), lr=0.03)
    for _ in range(60):
        optimizer.zero_grad()
        depth = model(images, joints)["local_points"][:, 0, 0, 0, 2]
        (error := (depth - wanted).square().mean()).backward()
        optimizer.step()
    assert error < 0.025, "a model that ignores the state stays at 0.25"


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_heads_compute_in_fp32_under_autocast(weights):
    model, seen = tiny().model.to(weights), {}
    heads = {name: child for name, child in model.named_children() if name.endswith("head")}
    hooks = [
        head.register_forward_hook(lambda head, inputs, output: seen.update({head: (inputs[0], output)}))
        for head in heads.values()
    ]
    with torch.autocast("cpu", torch.bfloat16):
        outputs = model(torch.rand(1, 2, 3, *SIZE), torch.rand(1, 9))
    assert {output.dtype for output in outputs.values()} == {torch.float32} and len(seen) == 12
    for hook in hooks:
        hook.remove()
    for head, (given_, output) in seen.items():
        assert head.float()(given_.float()).equal(output)


def test_the_loss_is_the_same_under_autocast(tmp_path):
    task, batch = tiny(), batch_of(tmp_path)
    outputs = task.model(batch["images"].movedim(-1, 2) / 255)

    def figures():
        targets = Targets.of(batch, task.model.parts, 8, 4)
        return loss_terms(outputs, targets), score(outputs, targets)

    with torch.autocast("cpu", torch.bfloat16):
        rounded = figures()
    torch.testing.assert_close(rounded, figures(), rtol=0, atol=0)


@pytest.mark.parametrize("numbers", ["random", "a rotation"])
def test_a_rotations_gradient_is_the_numerical_one(numbers):
    torch.manual_seed(0)
    values = torch.randn(6, 9, dtype=torch.float64)
    values = values if numbers == "random" else nearest_rotation(values).flatten(1)
    assert torch.autograd.gradcheck(nearest_rotation, values.requires_grad_())
    torch.testing.assert_close(torch.linalg.det(nearest_rotation(values)), torch.ones(6, dtype=torch.float64))


def test_the_nearest_rotation_is_the_one_that_an_svd_gives():
    numbers = torch.randn(10_000, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    u, _, vt = torch.linalg.svd(torch.nn.functional.normalize(numbers.view(-1, 3, 3), dim=-1))
    u[..., 2] *= torch.linalg.det(u @ vt).sign()[:, None]
    torch.testing.assert_close(nearest_rotation(numbers), u @ vt, rtol=0, atol=1e-10)


@pytest.mark.parametrize("diagonal", [(0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 1, -1), (-1, -1, -1), (1, -1, -1)])
def test_a_singular_matrix_or_a_mirror_gets_a_nearest_rotation_and_a_finite_gradient(diagonal):
    matrix = torch.tensor(diagonal).float().diag().requires_grad_()
    rotation = nearest_rotation(matrix.flatten())
    torch.testing.assert_close((rotation @ rotation.T, rotation.det()), (torch.eye(3), torch.tensor(1.0)))
    best = sum(map(abs, diagonal)) - 2 * (matrix.det() < 0).item()  # A mirror must flip one of its axes.
    assert (rotation * matrix).sum().item() == pytest.approx(best)
    assert torch.autograd.grad(rotation, matrix, torch.arange(9.0).view(3, 3))[0].isfinite().all()
    assert nearest_rotation(matrix.flatten() + torch.nan).isnan().all()  # The loop then skips the step.


@given(st.integers(0, 1000))
def test_no_factor_aligns_better_than_the_one_found(seed):
    random = torch.Generator().manual_seed(seed)
    predicted, true = 0.5 + torch.rand(2, 1, 1, 8, 8, 3, generator=random)
    valid = torch.randperm(64, generator=random).view(1, 1, 8, 8) < 32
    factors = torch.cat([alignment_scale(predicted, true, valid), torch.linspace(0.3, 3, 200)])
    costs = ((factors[:, None, None] * predicted[valid] - true[valid]).abs() / true[valid][:, 2:]).sum((1, 2))
    assert costs[0] <= costs.min() * (1 + 1e-5)


@given(st.floats(-20, 90), st.floats(-20, 70))
def test_a_heat_map_is_the_originals_bell(x, y):
    keypoint = torch.tensor([[[[x, y]]]])
    (u, v), expected = keypoint.flatten().int().tolist(), torch.zeros(56, 70)
    if inside := 16 <= u < 70 - 17 and 16 <= v < 56 - 17:
        squares = torch.arange(-16, 17) ** 2
        expected[v - 16 : v + 17, u - 16 : u + 17] = (-(squares + squares[:, None]) / 128).exp()
    shown, maps = heat_maps(keypoint, 56, 70, 16)
    torch.testing.assert_close(maps[0, 0, ..., 0], expected)
    assert shown.equal(keypoint if inside else torch.full_like(keypoint, -1))


def test_heads_that_saw_no_masks_are_not_scored(tmp_path):
    task, plain = tiny(), scenes(tmp_path / "plain", without=["mask"])
    task.model.eval()
    labelled, unlabelled = batch_of(tmp_path / "a"), batch_of(tmp_path / "b", without=["mask"])
    assert task.evaluate(labelled) != task.evaluate(unlabelled)
    known = task.survey_data({"train": RobotScenes([plain], size=SIZE)}, score=True, known={})
    (stored := tiny()).survey_data({}, score=True, known=known)
    stored.model.eval()
    assert task.evaluate(labelled) == task.evaluate(unlabelled) == stored.evaluate(labelled)
