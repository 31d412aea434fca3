"""Trains the task in next_frame.py. Run it with `ds-train train examples/own_model/config.py`."""

custom_imports = ["next_frame"]  # This module, beside the config, registers the task and the data set.

task = dict(type="NextFrame", width=32)
data = dict(
    train=dict(type="MovingSquares", length=4096),
    val=dict(type="MovingSquares", length=64),
    batch_size=32,
    micro_batch_size=8,
    num_workers=0,
)
optim = dict(type="AdamW", lr=5e-3, schedule=dict(type="Cosine", warmup=10))
ema = dict(decay=0.8)
engine = dict(zero_stage=3, precision="fp32", activation_checkpointing=True)
train = dict(length="1_epochs")
evaluation = dict(every=64, best="val/error")
work_dir = "runs/own_model"
