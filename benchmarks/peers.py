"""Runs one rank of another trainer on the model of `transformer.py`, for `loop.py` to compare with.

    python benchmarks/peers.py NAME [DEEPSPEED_JSON]

None of the trainers logs anything.
"""

import json
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformer import CLIP, LR, Tokens, Transformer


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), LR, fused=True)


def import_deepspeed() -> Any:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Like ds-train, this uses only gloo.
    return deepspeed


def bare(settings: dict[str, Any]) -> None:
    """Train with DeepSpeed alone."""
    deepspeed, model = import_deepspeed(), Transformer()
    dist.init_process_group("gloo")
    engine = deepspeed.initialize(model=model, optimizer=adamw(model), config=settings)[0]
    for batch in DataLoader(Tokens()):
        engine.backward(engine(batch))
        engine.step()


def accelerate(settings: dict[str, Any]) -> None:
    import_deepspeed()
    from accelerate import Accelerator, DeepSpeedPlugin, DistributedType

    accelerator, model = Accelerator(deepspeed_plugin=DeepSpeedPlugin(settings)), Transformer()
    if accelerator.distributed_type != DistributedType.DEEPSPEED:
        raise SystemExit(f"On this machine Accelerate chooses {accelerator.distributed_type.name}.")
    model, optimizer, loader = accelerator.prepare(model, adamw(model), DataLoader(Tokens()))
    for batch in loader:
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()


def lightning(settings: dict[str, Any] | None = None) -> None:
    """Train with Lightning: on DeepSpeed if there are `settings`, and otherwise on DDP."""
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import DeepSpeedStrategy

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Transformer()

        def training_step(self, batch: Tensor) -> Tensor:
            return self.model(batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return adamw(self)

    quiet: dict[str, Any] = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    strategy = DeepSpeedStrategy(config=settings) if settings else "ddp"
    trainer = Trainer(accelerator="cpu", devices=2, strategy=strategy, gradient_clip_val=CLIP, **quiet)
    trainer.fit(Module(), DataLoader(Tokens()))


def plain_loop(model: nn.Module) -> None:
    optimizer = adamw(model)
    for batch in DataLoader(Tokens()):
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()


def ddp() -> None:
    dist.init_process_group("gloo")
    plain_loop(nn.parallel.DistributedDataParallel(Transformer(), gradient_as_bucket_view=True))


def fsdp2() -> None:
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    mesh, model = dist.init_device_mesh("cpu", (dist.get_world_size(),)), Transformer()
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    plain_loop(model)


if __name__ == "__main__":
    name, *given = (word for word in sys.argv[1:] if not word.startswith("--local_rank"))
    trainers = {trainer.__name__: trainer for trainer in (bare, accelerate, lightning, ddp, fsdp2)}
    trainers[name](*map(json.loads, given))
