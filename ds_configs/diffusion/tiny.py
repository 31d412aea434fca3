"""A small RVD, which learns to continue the shipped clip on two CPU cores in a few minutes.

LPIPS is off in validation, because its backbone needs a download.
"""

_clips = dict(type="VideoFolder", root="{{ fileDirname }}/../footage/bigbuckbunny_256p.mp4", size=32)

task = dict(
    type="VideoDiffusion",
    # Predicting the noise, as the published models do, takes far longer to give a picture.
    model=dict(type="RVD", dim=16, dim_mults=(1, 2), transform_dim_mults=(1, 1), pred_mode="pred_true"),
    context_frames=2,
    ensemble=2,
    sampling_steps=5,
)
data = dict(
    # Training sees the first 80% of the frames, and validation the rest.
    train=dict(**_clips, num_frames=4, span=(0.0, 0.8), clips_per_video=64),
    val=dict(**_clips, num_frames=5, span=(0.8, 1.0), clips_per_video=4),
    batch_size=4,
    num_workers=1,
)
optim = dict(type="Adam", lr=3e-3, clip_grad_norm=1.0, schedule=dict(type="Cosine", warmup=5, final=0.1))
ema = dict(decay=0.9)
engine = dict(precision="fp32")
train = dict(length=120)
evaluation = dict(every=60, best="val/crps")
checkpoint = dict(every=60)
