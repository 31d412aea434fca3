"""Define user-style networks and losses, each with one trait that DeepSpeed alone would get wrong."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ds_train.registry import DATASETS, TASKS
from ds_train.task import Loss, Task
from tests.support.toys import STRICT_ZERO

WIDTH = 8


@dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    index: int
    label: str | None = None


@DATASETS.register_module()
class Rows:
    """Provide four samples, so that a batch of four holds them all and their order does not matter."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return Sample(torch.randn(2 + index, WIDTH, generator=torch.Generator().manual_seed(index)), index)


@DATASETS.register_module()
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(Rows()[index] for index in range(4))


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Plain(nn.Module):
    """Apply three linear layers. Subclasses change the middle layer or the loss."""

    def __init__(self):
        super().__init__()
        self.stem, self.block, self.head = linear(), linear(), linear()

    def middle(self, x, index):
        return self.block(x)

    def forward(self, x, index):
        return self.head(self.middle(self.stem(x.to(self.stem.bias.dtype)).tanh(), index).tanh())

    def loss(self, x, index, step):
        return Loss(F.mse_loss(self(x, index).float(), x))


class BuiltInBf16(Plain):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(linear().requires_grad_(False), nn.LayerNorm(WIDTH))
        self.bfloat16()


class ChannelsLast(Plain):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(3, 2, 1))
        self.register_buffer("mask", torch.rand(1, 2, 2, 2))
        self.register_buffer("positions", torch.arange(WIDTH).expand(3, -1))
        self.to(memory_format=torch.channels_last)

    def middle(self, x, index):
        return (self.block(x.view(-1, 2, 2, 2)) * self.mask).reshape(x.shape)


class OddBuffers(Plain):
    DTYPES = ("complex128", "complex64", "float64", "bfloat16", "float8_e4m3fn", "int16", "uint16", "bool")

    def __init__(self):
        super().__init__()
        for name in self.DTYPES:
            self.register_buffer(f"of_{name}", torch.arange(WIDTH).to(getattr(torch, name)))
        self.of_complex128 *= (1 + 2j) / 3
        self.register_buffer("large", torch.tensor(2**62 + 1))
        self.register_buffer("turning", torch.tensor([1 + 0j], dtype=torch.complex128))
        self.codes = nn.Parameter(torch.arange(WIDTH, dtype=torch.int8), requires_grad=False)

    def middle(self, x, index):
        self.large += 1
        self.turning *= 0.6 + 0.8j
        return self.block(x) + self.of_complex128.imag.float() * self.turning.imag.float() + self.codes / 9


class Annealed(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.gain, self.history = 1.0, []

    def get_extra_state(self):
        return {"gain": self.gain, "history": self.history, "as_tensor": torch.tensor(self.gain)}

    def set_extra_state(self, state):
        self.gain, self.history = state["gain"], state["history"]

    def forward(self, x):
        self.gain, self.history = 0.8 * self.gain, [*self.history, "cooled"]
        return self.gain * super().forward(x)


class ExtraState(Plain):
    def __init__(self):
        super().__init__()
        self.block = Annealed()


class ConstantBeforeForward(Plain):
    def loss(self, x, index, step):
        return Loss(0.0) if index == 1 or step == 2 else super().loss(x, index, step)


class ConstantAfterForward(Plain):
    def loss(self, x, index, step):
        loss = super().loss(x, index, step)
        return Loss(x.new_ones(())) if index == 1 or step == 2 else loss


class InfiniteConstant(Plain):
    def loss(self, x, index, step):
        return Loss(torch.inf) if (step, index) == (1, 1) or step == 2 else super().loss(x, index, step)


class UnusedOutput(Plain):
    def loss(self, x, index, step):
        hidden = self.stem(x)
        first, second = F.mse_loss(self.block(hidden), x), F.mse_loss(self.head(hidden), -x)
        return Loss(first + second if index == 1 else first)


@dataclass(slots=True, frozen=True)
class Posterior:
    mean: torch.Tensor
    spread: dict


class Head(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.weight, self.kind = nn.Parameter(torch.randn(WIDTH, 2 * WIDTH) / 3), kind

    def forward(self, x):
        mean, spread = (x @ self.weight).chunk(2, dim=-1)
        if self.kind == "dataclass":
            return Posterior(mean, {"log": spread})
        return torch.distributions.Independent(torch.distributions.Normal(mean, spread.sigmoid()), 1)


class Count(nn.Module):
    def forward(self, x):
        return len(x)


class ObjectOutputs(Plain):
    def __init__(self):
        super().__init__()
        self.block, self.other, self.count = Head("dataclass"), Head("distribution"), Count()

    def middle(self, x, index):
        posterior = self.block(x)
        density = self.other(posterior.mean).log_prob(x)[..., None]
        return posterior.spread["log"] + density / (20 * self.count(x))


class Chooser(nn.Module):
    data_dependent = True

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([linear(), linear()])

    def forward(self, x, index):
        return Posterior(self.experts[index % 2](x), {})


class AwkwardWholeBlock(Plain):
    """Call a block that takes keywords and returns a dataclass, so DeepSpeed's own hook never fires."""

    def __init__(self):
        super().__init__()
        self.block = Chooser()

    def middle(self, x, index):
        return self.block(x=self.block(x=x, index=index).mean, index=index // 2).mean


class GradientPenalty(ObjectOutputs):
    def loss(self, x, index, step):
        fake = self(-x, index).mean()
        score = self(x := x.clone().requires_grad_(), index)
        if step == 1:  # The penalty is lazy: this step leaves it out.
            return Loss(fake - score.mean())
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        return Loss(fake - score.mean() + slope.square().mean())


class MarkedBlock(nn.Linear):
    checkpointable = always_checkpointed = data_dependent = True


class PenaltyThroughMarkedBlock(Plain):
    def __init__(self):
        super().__init__()
        self.block = MarkedBlock(WIDTH, WIDTH)

    def loss(self, x, index, step):
        score = self(x := x.clone().requires_grad_(), index)
        return Loss(score.mean() + torch.autograd.grad(score.sum(), x, create_graph=True)[0].square().mean())


class AdaptiveWeight(Plain):
    def loss(self, x, index, step):
        output = self(x, index)
        terms = F.mse_loss(output, x), output.abs().mean()
        norms = [torch.autograd.grad(term, self.block.weight, retain_graph=True)[0].norm() for term in terms]
        return Loss(terms[0] + norms[0] / norms[1] * terms[1] / 2)


class ReentrantTwice(Plain):
    def middle(self, x, index):
        return checkpoint(self.block, checkpoint(self.block, x, use_reentrant=True), use_reentrant=True)


class TwiceInOneCheckpoint(Plain):
    def middle(self, x, index):
        return checkpoint(lambda x: self.block(self.block(x).tanh()), x, use_reentrant=False)


class ReentrantBranch(Plain):
    def __init__(self):
        super().__init__()
        self.block = nn.ModuleList(linear() for _ in range(4))

    def middle(self, x, index):
        for number, layer in enumerate(self.block):
            x = x if number == index else x + checkpoint(layer, x, use_reentrant=True)
        return x


class Weighted(Plain):
    """Weight each sample's loss by its number of rows, so that a step's loss is the mean over rows.

    Sample 2 contributes no rows, so its own mean is NaN and its weight is zero.
    """

    def loss(self, x, index, step):
        errors = (self(x, index) - x).square()[:, : 0 if index == 2 else None].mean(dim=-1).flatten()
        errors = errors[errors.isfinite()]
        return Loss(errors.mean(), {"rows": torch.tensor(len(errors))}, weight=torch.tensor(len(errors)))


class MaskedMean(Plain):
    """Divide by a count on the device, so that sample 2's loss and its gradient are 0 / 0."""

    def loss(self, x, index, step):
        mask = torch.full_like(x, index != 2)
        return Loss(((self(x, index) - x).square() * mask).sum() / mask.sum(), weight=mask.sum())


class _IgnoresSecond(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, weight: x + weight.sum())
    backward = staticmethod(lambda ctx, gradient: (gradient, None))


class WeightedWithoutAGradient(MaskedMean):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.full((2,), 0.1))

    def middle(self, x, index):
        return _IgnoresSecond.apply(self.block(x), self.offset)


class LeavesATensorOnTheCpu(Plain):
    def middle(self, x, index):
        return x + torch.ones(WIDTH)


class UnsafeUnderCudaAutocast(Plain):
    def loss(self, x, index, step):
        return Loss(nn.functional.binary_cross_entropy(self(x, index).sigmoid(), x.sigmoid()))


class LateBranch(ReentrantBranch):
    def loss(self, x, index, step):
        return super().loss(x, index if step >= 2 else -1, step)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.layer(ctx.x).backward(gradient)
        return None, ctx.x.grad


class OwnReentrant(Plain):
    def middle(self, x, index):
        return _Recompute.apply(self.block, x)


class CallsBackward(Plain):
    def loss(self, x, index, step):
        super().loss(x, index, step).value.backward()
        return Loss(0.0)


class Complex(Plain):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(3, dtype=torch.cfloat))


class Lazy(Plain):
    def __init__(self):
        super().__init__()
        self.block = nn.LazyLinear(WIDTH)


class TiedByData(Plain):
    def __init__(self):
        super().__init__()
        self.head.weight.data = self.stem.weight.data


class GrowingBuffer(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(0))

    def middle(self, x, index):
        self.cache = torch.zeros(len(x))
        return x


class WritesItsCodebook(Plain):
    def __init__(self):
        super().__init__()
        self.codebook = nn.Embedding(3, WIDTH).requires_grad_(False)

    def middle(self, x, index):
        code = self.codebook(torch.tensor(index % 3, device=x.device))
        self.codebook.weight.data.lerp_(x.detach().mean(dim=(0, 1)), 0.1)
        return x + code


class ClipsLate(Plain):
    def loss(self, x, index, step):
        if step == 4:
            self.head.bias.data.clamp_(-0.01, 0.01)
        return super().loss(x, index, step)


class MaxNorm(Plain):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, WIDTH, max_norm=1)


class FunctionalGradient(Plain):
    def loss(self, x, index, step):
        return Loss(torch.func.grad(lambda x: self(x, index).sum())(x).square().mean())


class PerturbsSome(Plain):
    def loss(self, x, index, step):
        probe = self(x := x.clone().requires_grad_(), index).sum()
        shift = torch.autograd.grad(probe, x)[0].sign() if index == 1 else 0
        return super().loss(x.detach() + 0.1 * shift, index, step)


class OpaqueExtraState(ExtraState):
    def __init__(self):
        super().__init__()
        self.block.history = [Count()]


class WrongShapes(Plain):
    def middle(self, x, index):
        return self.block(x[..., 1:])


class FailsInEvaluation(Plain):
    def middle(self, x, index):
        return self.block(x) * (1 / int(self.training))


class ReadsItsValues(Plain):
    """Read a tensor's values in the forward pass, which a trial run without values cannot do."""

    def middle(self, x, index):
        return self.block(x) * float(x.detach().cpu().numpy().std())


@TASKS.register_module()
class Brought(Task):
    def __init__(self, trait: str, sharing: bool = False):
        torch.manual_seed(3)
        self.nets = {"main": globals()[trait]()}
        if sharing:
            self.nets["other"] = nn.Sequential(self.nets["main"].stem, linear())

    def loss(self, net, batch, step):
        return self.nets["main"].loss(batch.x, int(batch.index), step)

    def evaluate(self, batch):
        return [{"size": self.nets["main"](batch.x, int(batch.index)).norm()}]


@TASKS.register_module()
class Duel(Task):
    """Train two networks in turn.

    The main network's gradient passes through the critic's marked block, which that step does not train.
    """

    def __init__(self):
        self.nets = {
            "main": linear(),
            "critic": nn.Sequential(MarkedBlock(WIDTH, WIDTH), nn.Tanh(), linear()),
        }

    def active_net(self, step):
        return list(self.nets)[step % 2]

    def loss(self, net, batch, step):
        score = self.nets["critic"](self.nets["main"](batch.x)).mean()
        return Loss(score if net == "critic" else -score)


def small_pretrained_model(library):
    if library == "transformers":
        from transformers import BertConfig, BertModel

        sizes = dict(hidden_size=WIDTH, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
        return BertModel(BertConfig(vocab_size=5, max_position_embeddings=8, **sizes))
    from diffusers import AutoencoderKL

    return AutoencoderKL(1, 1, block_out_channels=(4,), norm_num_groups=2)


@TASKS.register_module()
class FromPretrained(Task):
    def __init__(self, library: str, folder: str):
        self.nets, self.library = (
            {"main": type(small_pretrained_model(library)).from_pretrained(folder)},
            library,
        )

    def loss(self, net, batch, step):
        inputs = dict(inputs_embeds=batch.x) if self.library == "transformers" else dict(sample=batch.x[None])
        return Loss(self.nets["main"](**inputs)[0].square().mean())


def brought(trait, **sections):
    return (
        dict(
            custom_imports=["tests.support.brought"],
            task=dict(type="Brought", trait=trait),
            data=dict(train=dict(type="Rows"), batch_size=4, num_workers=0),
            optim=dict(type="SGD", lr=0.1, momentum=0.5, clip_grad_norm=0.4),
            engine=dict(precision="fp32", tf32=False, deepspeed=dict(zero_optimization=STRICT_ZERO)),
            train=dict(length=5, hang_timeout=60),
            logging=dict(every=1, count_flops=False),
        )
        | sections
    )
