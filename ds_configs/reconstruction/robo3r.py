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
    batch_size=32 * 12,  # Pictures.
    micro_batch_size=12,
    num_workers=8,
)
optim = dict(
    type="AdamW",
    lr=2e-5,
    betas=(0.9, 0.95),
    weight_decay=0.05,
    decay_1d=False,
    groups=[dict(match="encoder", frozen=True, lr_mult=0.1)],  # The rate is for optim.groups.0.frozen=False.
    clip_grad_norm=1.0,
    max_loss=10,
    schedule=dict(type="Cosine", warmup=500, warmup_from=0.01),
)
# Autocast covers all but the heads, which TF32 would round.
engine = dict(zero_stage=3, precision="bf16", tf32=False, activation_checkpointing=True)
train = dict(length="10000_epochs")  # The original's figure, in effect a constant rate until it is stopped.
evaluation = dict(every=5000, micro_batch_size=6, best="val/point_error")
checkpoint = dict(every=5000)
seed = 42
