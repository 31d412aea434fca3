"""A small tokenizer, which learns the shipped clip on two CPU cores in about a minute."""

_clips = dict(
    type="VideoFolder", root="{{ fileDirname }}/../footage/bigbuckbunny_256p.mp4", num_frames=4, size=32
)

task = dict(
    type="VideoTokenizer",
    model=dict(type="FSQTokenizer", patch_size=4, embed_dim=32, num_heads=4, hidden_dim=96, num_blocks=1),
)
data = dict(
    # Training sees the first 80% of the frames, and validation the rest.
    train=dict(**_clips, span=(0.0, 0.8), clips_per_video=64),
    val=dict(**_clips, span=(0.8, 1.0), clips_per_video=6),
    batch_size=4,
    num_workers=1,
)
optim = dict(
    type="AdamW",
    lr=5e-3,
    decay_1d=False,
    clip_grad_norm=1.0,
    schedule=dict(type="Cosine", warmup=10, final=0.1),
)
engine = dict(precision="fp32")
train = dict(length=200)
evaluation = dict(every=100, best="val/psnr")
checkpoint = dict(every=100)
