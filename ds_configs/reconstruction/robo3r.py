"""The published Robo3R recipe: Robo3R-4M on 32 GPUs, from Pi3's weights, which are non-commercial."""

_data = "data/Robo3R"

task = dict(type="Reconstruction", model=dict(type="Robo3R"))
init_from = "weights/pi3.pth"
data = dict(
    train=dict(
        type="RobotScenes",
        root=[
            f"{_data}/100kScenes_dtc-objaverse_not-in-gripper",
            f"{_data}/20kScenes_dtc-objaverse_in-gripper",
        ],
        views=(1, 2),
        size=(476, 630),
    ),
    val=dict(
        type="RobotScenes",
        root=[f"{_data}/1kScenes_not-in-gripper_test", f"{_data}/1kScenes_in-gripper_test"],
        max_samples=2000,
        views=2,
        size=(476, 630),
    ),
    batch_size=32 * 12,  # Batch sizes count pictures, not samples.
    micro_batch_size=12,
    num_workers=8,
)
optim = dict(
    type="AdamW",
    lr=2e-5,
    betas=(0.9, 0.95),
    weight_decay=0.05,
    decay_1d=False,
    # lr_mult takes effect only if the encoder is unfrozen, with optim.groups.0.frozen=False.
    groups=[dict(match="encoder", frozen=True, lr_mult=0.1)],
    clip_grad_norm=1.0,
    max_loss=10,
    schedule=dict(type="Cosine", warmup=500, warmup_from=0.01),
)
# The heads run outside autocast, and TF32 is off because it would round their results.
# Nothing is recomputed, since `ds-train plan` gives 50.2 GiB on each of 32 GPUs, and an H100 has 80.
engine = dict(zero_stage=2, precision="bf16", tf32=False)
# This length is the original's. In effect, the learning rate stays constant until the run is stopped.
train = dict(length="10000_epochs")
evaluation = dict(every=5000, micro_batch_size=6, best="val/point_error")
checkpoint = dict(every=5000)
seed = 42
