"""The settings that the published RVD (residual video diffusion) recipes share.

A recipe adds the size of the model and of the frames.
"""

task = dict(
    type="VideoDiffusion",
    model=dict(type="RVD", timesteps=1600, pred_mode="noise"),
    loss_type="l1",
    context_frames=4,
    lpips_metric=dict(type="LPIPS", net="alex"),
)
data = dict(
    train=dict(type="VideoFolder", root="videos/train", num_frames=8, clips_per_video=1),
    val=dict(type="VideoFolder", root="videos/val", num_frames=20, clips_per_video=1),
    batch_size=8,
)
optim = dict(type="Adam", lr=5e-5, schedule=dict(type="Exponential", every=100_000, gamma=0.8, final=0.2))
ema = dict(decay=0.99, start=2000, every=5, bias_correction=False)
engine = dict(precision="fp32")
train = dict(length="1000000_steps")
evaluation = dict(every=4000, max_samples=16, previews=1, best="val_ema/crps")
checkpoint = dict(every=4000)
