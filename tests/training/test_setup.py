"""Parameter groups, schedules, and what is refused before a process group starts."""

import sys
import types

import pytest
import torch

from ds_train.config.load import load_config
from ds_train.engine.blocks import prepare_blocks
from ds_train.errors import UserError
from ds_train.optim.optimizers import adamw
from ds_train.registry import MODELS
from ds_train.training.setup import set_up
from tests.support.jobs import write_config
from tests.support.toys import regression


def plan(*options):
    return set_up(load_config("video_vae/tiny", options), cuda=False)


def settings_by_name(net):
    groups = {parameter: group for group in net.optimizer.param_groups for parameter in group["params"]}
    return {
        name: (groups[p]["lr_mult"], groups[p]["weight_decay"]) if p in groups else None
        for name, p in net.module.named_parameters()
    }


def test_groups_by_pattern():
    rules = "[{match: encoder, lr_mult: 0.1}, {match: '*.mid.*', weight_decay: 0.5}, "
    rules += "{match: generator.decoder.tail, frozen: true}]"
    found = settings_by_name(plan(f"optim.groups={rules}", "optim.decay_1d=False").nets[0])
    assert found["encoder.conv_out.weight"] == (0.1, 1e-4)
    assert found["encoder.mid.0.conv1.weight"] == (0.1, 0.5)
    assert found["decoder.mid.0.conv1.weight"] == (1, 0.5)
    assert found["decoder.mid.0.conv1.bias"] == found["decoder.norm_out.weight"] == (1, 0)
    assert found["decoder.tail.0.conv1.weight"] is None


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("optim.groups=[{match: encodr, frozen: true}]", "Did you mean 'encoder'"),
        ("optim.groups=[{match: '*', frozen: true}]", "Every parameter of generator is frozen"),
        ("optim.nets.discriminater.lr=1", "Did you mean 'discriminator'"),
        ("ema.nets=[genrator]", "Did you mean 'generator'"),
        ("evaluation.best=val/pnsr", "Did you mean 'val/psnr'"),
        ("data.train.num_frames=16", "data.train: .* Use 13 or 17"),
        ("data.val.size=30", "data.val: .* Use 24 or 32"),
        ("data.val.size=8", "SSIM needs"),
        ("data.train.root=nowhere", "data.train: .*nowhere does not exist"),
        ("task.chunk_frames=6", "Use 4 or 8"),
        ("task.model.norm_type=groupnorm", "task.model: .*multiples of 32"),
        ("task.model.scale=[1,1,1,1]", "each of the 8 latent channels"),
        ("task.perceptual=dict(type=LPIPS, weights=nowhere.pth)", "nowhere.pth cannot be read"),
    ],
)
def test_a_mistake_is_found_before_any_process_group(option, words):
    with pytest.raises(UserError, match=words):
        plan(option)
    assert not torch.distributed.is_initialized()


def torch_factors(make, count):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    schedule, factors = make(optimizer), []
    for _ in range(count):
        factors.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    return factors


S = torch.optim.lr_scheduler


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (dict(type="Constant", warmup=4, warmup_from=0.2), lambda o: S.LinearLR(o, 0.2, total_iters=4)),
        (dict(type="Constant", warmup=50, warmup_from=0.2), lambda o: S.LinearLR(o, 0.2, total_iters=50)),
        (
            dict(type="Cosine", warmup=4, warmup_from=0.1, final=0.05),
            lambda o: S.SequentialLR(
                o, [S.LinearLR(o, 0.1, total_iters=4), S.CosineAnnealingLR(o, 16, 0.05)], [4]
            ),
        ),
        (
            dict(type="MultiStep", milestones=[3, "12_epochs"], gamma=0.5),
            lambda o: S.MultiStepLR(o, [3, 10], 0.5),
        ),
        (dict(type="Exponential", every=3, gamma=0.8), lambda o: S.StepLR(o, 3, 0.8)),
    ],
)
def test_schedules_match_torch(run, ours, theirs):
    config = regression(train=dict(length=20, stop_at=5))
    config["optim"]["schedule"] = ours
    schedule = set_up(load_config(str(write_config(config, run))), cuda=False).nets[0].schedule
    assert [schedule(update) for update in range(20)] == pytest.approx(torch_factors(theirs, 20))


def test_each_network_of_a_gan_finishes_its_own_cosine():
    generator, discriminator = plan("train.length=30", "task.disc_start=10", "optim.schedule.final=0").nets
    assert (generator.schedule(10), discriminator.schedule(5)) == pytest.approx((0.5, 0.5))
    assert (generator.schedule(20), discriminator.schedule(10)) == (0, 0)


class CountsCalls(torch.optim.Optimizer):
    """Has the one habit of apex's FusedAdam that matters to us: its step count lives in the group."""

    def __init__(self, params, **settings):
        super().__init__(params, settings)
        self.seen = []

    def step(self):
        group = self.param_groups[0]
        group["step"] = group.get("step", 0) + 1
        self.seen.append(group["step"])


@pytest.mark.parametrize("extension", [True, False])
def test_apex_is_used_only_with_its_extension_and_counts_steps_per_tensor(monkeypatch, extension):
    monkeypatch.setitem(sys.modules, "apex", types.ModuleType("apex"))
    monkeypatch.setitem(sys.modules, "apex.optimizers", types.SimpleNamespace(FusedAdam=CountsCalls))
    monkeypatch.setitem(sys.modules, "amp_C", types.ModuleType("amp_C") if extension else None)
    sub_groups = [torch.zeros(2), torch.zeros(3)]
    optimizer = adamw([{"params": sub_groups}], lr=1.0, on_gpu=True)
    assert isinstance(optimizer, CountsCalls if extension else torch.optim.AdamW)
    for master in sub_groups * 2:
        master.grad, optimizer.param_groups[0]["params"] = torch.ones_like(master), [master]
        optimizer.step()
    assert [optimizer.state[master]["step"] for master in sub_groups] == [2, 2]
    assert not extension or optimizer.seen == [1, 1, 2, 2]


def test_layer_decay_lowers_the_rate_block_by_block_towards_the_input():
    rules = (
        "optim.groups=[{match: backbone, layer_decay: 0.5, frozen: false}, {match: '*.adapter', lr_mult: 3}]"
    )
    found = settings_by_name(set_up(load_config("detection/tiny_e2e", [rules]), cuda=False).nets[0])
    names = ["patch_embed.weight", "blocks.0.mlp.0.weight", "blocks.1.mlp.2.weight", "blocks.1.adapter.gamma"]
    assert [found[f"backbone.backbone.{name}"][0] for name in names] == [0.125, 0.25, 0.5, 1.5]
    assert found["projection.embed.0.conv.weight"][0] == 1


def test_a_block_that_asks_for_it_is_always_recomputed():
    def calls(option):
        plan = set_up(load_config("detection/tiny_e2e", [option]), cuda=False)
        prepare_blocks(model := plan.task.model, plan.config.engine)
        seen = []
        model.backbone.backbone.blocks[1].norm1.register_forward_hook(lambda *_: seen.append(1))
        model(torch.zeros(1, 48, 32, 32, 3, dtype=torch.uint8)).logits.sum().backward()
        return len(seen)

    assert [calls(f"task.model.backbone.backbone.with_cp={enabled}") for enabled in (False, True)] == [1, 2]
    assert calls("engine.recompute_cheap_ops=False") == 1  # That overrides this config's with_cp=True.


def test_a_users_part_may_take_a_built_in_name(monkeypatch):
    monkeypatch.setitem(MODELS.module_dict, "FocalLoss", MODELS.find("FocalLoss"))

    @MODELS.register_module()
    class FocalLoss(torch.nn.Module):
        pass

    assert type(set_up(load_config("detection/tiny"), cuda=False).task.model.rpn_head.cls_loss) is FocalLoss
