"""The recipe that TinyWorlds ships: 138,821 parameters and 1,024 token ids, on gameplay at 64x64."""

_clips = dict(type="VideoFolder", root="videos", num_frames=4, stride=2, size=64, resize="stretch")

task = dict(
    type="VideoTokenizer",
    model=dict(
        type="FSQTokenizer",
        patch_size=4,
        embed_dim=32,
        num_heads=8,
        hidden_dim=128,
        num_blocks=4,
        latent_dim=5,
        num_bins=4,
    ),
)
data = dict(
    # A data set is often one long recording, so the end of each is held out. The original holds out nothing.
    train=dict(**_clips, span=(0.0, 0.95), clip_step=1),
    val=dict(**_clips, span=(0.95, 1.0)),
    batch_size=350,
    micro_batch_size=175,
)
optim = dict(
    type="AdamW",
    lr=1e-3,
    weight_decay=0.01,
    decay_1d=False,
    clip_grad_norm=1.0,
    schedule=dict(type="Cosine", warmup=2000, final=0.01),
)
engine = dict(recompute_cheap_ops=False)  # `ds-train plan` gives only 3.8 GiB with everything kept.
train = dict(length="40000_steps")
evaluation = dict(every=2500, best="val/psnr")
checkpoint = dict(every=2500)
